"""Run a scripted conversation under each chat template in a folder, and compare every prompt with a full rendering.

Each template gets a byte-level tokenizer with its control tokens, and each of the policy's replies is written as the
template would write it. Each turn gets a verdict. "joined" means that the template kept the history, and the appended
ids equal the full rendering. "rewritten" means that the template changed the history, and `rewritten_ids` equals the
full rendering. "DIFFERS" means that the ids do not match, and "MISREAD" that the reply was parsed incorrectly.

A template that Umbel rejects for tools gets a conversation without tools. The exit status is 1 if a template that is
accepted for tools fails any turn.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.support.chats import tokenizer_for, turn_format
from umbel.data.probe_messages import TOOLS, Message
from umbel.episodes.turn_format import TurnFormat

CONTROL = re.compile(r"<[|｜][^\s<>{}'\"]+[|｜]>|<(?:\w+_of_turn|/?seed:\w+|/?assistant|sep)>|\[e~\[|\]~b\]")
RIGHT = ("joined", "rewritten")


def calling(*keys: str) -> tuple[Message, list[Message]]:
    calls = [{"type": "function", "function": {"name": "look_up", "arguments": {"count": 3, "key": k}}} for k in keys]
    results = [{"role": "tool", "name": "look_up", "content": f"{key} is in the air"} for key in keys]
    return {"role": "assistant", "content": "", "reasoning_content": "I must look.", "tool_calls": calls}, results


def answering(answer: str) -> tuple[Message, list[Message]]:
    turn = {"role": "assistant", "content": answer, "reasoning_content": "Now I know."}
    return turn, [{"role": "user", "content": "And then?"}]


class Game:
    """One conversation, with the token ids that the policy has read and written so far."""

    def __init__(self, tokenizer: Any, with_tools: bool, **options: Any) -> None:
        self.tokenizer, self.format = tokenizer, turn_format(tokenizer, **options)
        self.options = {**options, "tools": TOOLS if with_tools else None}
        self.history: list[Message] = [{"role": "user", "content": "Where is it?"}]
        self.ids = self.rendered(self.history)
        self.thinks = not tokenizer.decode(self.ids).rstrip().endswith(("</think>", "<channel|>"))

    def play(self) -> Iterator[str]:
        """Play the scripted conversation, and yield a verdict for each turn."""
        script = [answering("In the air."), answering("It lands.")]
        if self.options["tools"]:
            script = [calling("a", "é")] if self.takes_parallel_calls() else [calling("é")]
            script += [calling("b"), answering("In the air."), calling("c")]
        for turn, new in script:
            yield self.step(turn, new)

    def step(self, turn: Message, new: list[Message]) -> str:
        if not self.thinks:
            turn = {key: value for key, value in turn.items() if key != "reasoning_content"}
        written = self.written(turn, new)
        message = self.format.parse(written, self.ids, self.options["tools"])
        if _said(message) != _said(turn):
            return "MISREAD"
        history, ids = [*self.history, message], self.ids + written
        rewritten = self.format.rewritten_ids(history, ids, new, self.options)
        self.ids = rewritten or ids + self.format.joining_ids(history, ids[-1], new, self.options)
        self.history = history + new
        ours, full = self.tokens(self.ids), self.tokens(self.rendered(self.history))
        if self.spelling(ours) != self.spelling(full):
            return "DIFFERS"
        if rewritten:  # where kept ids meet new ones, two tokens may stay apart that encoding would merge
            return "rewritten"
        joined = ours[len(ids) :]
        return "joined" if joined == full[len(full) - len(joined) :] else "DIFFERS"

    def tokens(self, ids: list[int]) -> list[str]:
        """Convert ids to tokens. gpt-oss stops at `<|return|>`, but renders it as `<|end|>` in the history."""
        return [token.replace("<|return|>", "<|end|>") for token in self.tokenizer.convert_ids_to_tokens(ids)]

    def spelling(self, tokens: list[str]) -> tuple[str, list[str]]:
        """Return the text of the tokens, and the control tokens among them."""
        controls = self.tokenizer.get_added_vocab()
        return "".join(tokens), [token for token in tokens if token in controls]

    def rendered(self, messages: list[Message], prompt: bool = True) -> list[int]:
        options = {**self.options, "add_generation_prompt": prompt, "tokenize": False}
        text = self.tokenizer.apply_chat_template(_as_given(self.format, messages), **options)
        return self.tokenizer.encode(text, add_special_tokens=False)

    def written(self, turn: Message, new: list[Message]) -> list[int]:
        """Return the ids of `turn` as the template renders a first reply, up to and including its stop token."""
        question = self.history[:1]
        prompt = self.rendered(question)
        for after in ([], new):  # the stop token may belong to the next message
            full = self.rendered([*question, turn, *after], prompt=False)
            start = next((i for i, (a, b) in enumerate(zip(prompt, full, strict=False)) if a != b), len(prompt))
            if stops := [i for i in range(start, len(full)) if full[i] in self.format.stop_ids]:
                break
        ids = full[start : stops[0] + 1]
        if not self.thinks and self.tokenizer.decode(ids[:1]) == "</think>":  # the prompt has written it already
            ids = ids[1:]
        is_thinking = self.tokenizer.decode(self.ids).rstrip().endswith("<think>")
        if is_thinking and "</think>" not in self.tokenizer.decode(ids):  # a template that never renders reasoning
            ids = self.tokenizer.encode(f"{turn['reasoning_content']}</think>", add_special_tokens=False) + ids
        return ids

    def takes_parallel_calls(self) -> bool:
        try:
            return "second" in self.tokenizer.decode(self.rendered([*self.history, calling("a", "second")[0]]))
        except Exception:
            return False


def _as_given(turns: TurnFormat, messages: list[Message]) -> list[Message]:
    given, call_ids = [], []
    for message in messages:
        paired = {"tool_call_id": call_ids.pop(0)} if message["role"] == "tool" and call_ids else {}
        given.append(turns.template.style.message({**message, **paired}))
        if message["role"] == "assistant":
            call_ids = [call["id"] for call in given[-1].get("tool_calls", ()) if "id" in call]
    return given


def _said(message: Message) -> tuple[str, list[Message]]:
    return message["content"], [call["function"] for call in message.get("tool_calls", ())]


def try_template(template: str, options: dict[str, Any]) -> tuple[str | None, bool, list[str]]:
    """Return the name of the matching response template, whether tools are accepted, and each turn's verdict."""
    controls = CONTROL.findall(template)
    tokenizer = tokenizer_for(template, next((token for token in controls if "of▁sentence" in token), "</s>"), controls)
    turns = turn_format(tokenizer, **options)
    try:
        turns.require_tools()
        with_tools = True
    except ValueError:
        with_tools = False
    verdicts: list[str] = []
    try:
        verdicts.extend(Game(tokenizer, with_tools, **options).play())
    except Exception as error:
        verdicts.append(f"RAISES {type(error).__name__}")
    return turns.syntax, with_tools, verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of .jinja files")
    parser.add_argument("--thinking", choices=["on", "off"], help="pass enable_thinking to the templates")
    args = parser.parse_args()
    options = {"enable_thinking": args.thinking == "on"} if args.thinking else {}
    has_failed = False
    print(f"{'template':52}{'calls read by':15}{'tools':9}turns")
    for path in sorted(args.folder.glob("*.jinja")):
        syntax, with_tools, verdicts = try_template(path.read_text(), options)
        print(f"{path.stem:52}{syntax or '-':15}{'yes' if with_tools else 'refused':9}{' '.join(verdicts)}")
        has_failed |= with_tools and not all(verdict in RIGHT for verdict in verdicts)
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
