"""Made-up runs, written through the real writer, and the data of a page about them."""

import json
import re

import numpy as np
from PIL import Image

from umbel.report import write_report
from umbel.report.files import LoggedCompletion, RunWriter
from umbel.report.record import RECORD_FILE, write_record
from umbel.report.thumbnails import store_thumbnail, thumbnail_name
from umbel.report.transcripts import logged_transcript, transcript_text
from umbel.transcript import Transcript, Turn

HOSTILE = "</script><img src=x onerror=window.ran=1><b>{{ 7 }}&amp;<!--\x1b[2J\x9b\u202e"
SPELT_OUT = r"</script><img src=x onerror=window.ran=1><b>{{ 7 }}&amp;<!--\u001b[2J\u009b\u202e"


def completion(text="text", reward=1.0, group=0, **fields):
    defaults = {
        "row": 10 + group,
        "prompt": f"prompt {group}",
        "rewards": {} if reward is None else {"exact": reward},
        "advantage": 0.0,
        "token_advantages": None,
        "finished": True,
        "length": 3,
        "columns": {},
        "extras": {},
    }
    return LoggedCompletion(group=group, completion=text, reward=reward, **defaults | fields)


def look_up(result="7", key="owl", name="look_up", **fields):
    """An episode of two turns."""
    call = {"type": "function", "function": {"name": name, "arguments": {"key": key}}}
    messages = [
        {"role": "assistant", "content": "", "reasoning_content": "I should look it up.", "tool_calls": [call]},
        {"role": "tool", "name": name, "content": result},
        {"role": "assistant", "content": "It is 7."},
    ]
    return Transcript(messages, [Turn(0, 1, 0, 0.5), Turn(2, 3, 2)], **fields)


def with_image(colour):
    return [{"type": "text", "text": "see"}, {"type": "image", "image": Image.new("RGB", (40, 30), colour)}]


def episode(transcript, folder=None, **fields):
    """Its images are stored in the run `folder`."""
    logged = logged_transcript(transcript, lambda image: thumbnail(folder, image.getpixel((0, 0))))
    return completion(transcript_text(logged), transcript=logged, **fields)


def thumbnail(folder, colour, size=(40, 30)):
    """The name of one that is stored in the run."""
    pixels = np.full((size[1], size[0], 3), colour, dtype=np.uint8)
    return store_thumbnail(folder, thumbnail_name(pixels), pixels).name


def evaluation(prefix, **metrics):
    """As Trainer logs it."""
    return {f"{prefix}_{name}": value for name, value in (metrics | {"samples_per_second": 1.0}).items()}


def started(folder, step=0):
    writer = RunWriter(folder)
    writer.start(step)
    return writer


def record(folder, model="tiny", changed=(), **options):
    fields = {
        "command": ["umbel", str(folder)],
        "algorithm": "GRPO",
        "model": {"name": model},
        "parent": None,
        "data": {"train": {"path": None, "name": "sums", "fingerprint": "abc"}},
        "prompt_format": {"system_prompt": None},
        "code": {},
        "script": {},
        "changed_options": list(changed),
        "options": {"output_dir": str(folder), **options},
        "versions": {},
        "hardware": {"processes": 1, "device": "cpu"},
    }
    write_record(folder / RECORD_FILE, fields)


def page_data(*runs):
    write_report(runs, output := runs[0] / "report.html")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', output.read_text(encoding="utf-8"))[1])
