"""Reading a config file as YAML 1.2."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, SafeConstructor, ScalarNode, YAMLError

from umbel.data.cells import size_fault
from umbel.data.files import read_text

_MAX_BYTES = 2**20
_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}
# The control characters that LaTeX commands and Windows paths turn into between double quotes.
_ACCIDENTAL_ESCAPE = re.compile(
    r"[\0\a\b\v\f\x1b\x85\u2028\u2029]|\r(?!\n)|\t(imes|ext|heta|frac|riangle|ilde|(an|au|o)\b)|\n(eq|abla|otin)\b"
    r"|^[A-Za-z]:[\t\n]"
)
_PATH_OPTION = re.compile("_dir|_path|dataset_name|checkpoint$")


class _Constructor(SafeConstructor):
    """A safe constructor that leaves dates as strings, and reads an unquoted `no` or `on` as a boolean.

    YAML 1.2 reads those words as strings, so `enable_thinking: no` would turn thinking on.
    """

    def construct_text(self, node: ScalarNode) -> str | bool:
        return node.value if node.style else _BOOLEANS.get(node.value.lower(), node.value)


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_scalar)
_Constructor.add_constructor("tag:yaml.org,2002:str", _Constructor.construct_text)


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parsed options, and the same options with each scalar as the string that the user wrote."""
    if not (path := path.expanduser()).is_file():
        raise FileNotFoundError(f"There is no config file {path}. Give its path from {Path.cwd()}, or in full.")
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} has over {_MAX_BYTES:,} bytes, which is too large for a config. Is it a data file?")
    text, yaml = read_text(path), YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        root = yaml.compose(text)
        options = (root and yaml.constructor.construct_document(root)) or {}
    except (YAMLError, RecursionError) as error:
        cause = "It is nested too deeply." if isinstance(error, RecursionError) else str(error).split("To suppress")[0]
        raise ValueError(f"The config file {path} is not valid YAML: {cause.strip()}") from error
    if size_fault(options):
        raise ValueError(f"{path} is too large or too deeply nested once its aliases are expanded. Simplify it.")
    if not isinstance(options, dict):
        raise ValueError(f"{path} holds {options!r:.80}. Put an `option: value` on each line.")
    for before, event in pairwise(yaml.parse(text)):
        if getattr(event, "style", None) == '"' and _has_accidental_escape(event.value, getattr(before, "value", "")):
            raise ValueError(
                f"{path}, line {event.start_mark.line + 1}: Between double quotes, a backslash makes a control "
                "character. Use single quotes."
            )
    return {str(name): value for name, value in options.items()}, _as_written(root) if options else {}


def _has_accidental_escape(text: str, key: str) -> bool:
    return bool(_ACCIDENTAL_ESCAPE.search(text) or (_PATH_OPTION.search(key) and not text.isprintable()))


def _as_written(node: Any) -> Any:
    if isinstance(node, MappingNode):
        return {str(key.value): _as_written(value) for key, value in node.value}
    return node.value if isinstance(node, ScalarNode) else list(map(_as_written, node.value))
