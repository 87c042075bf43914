"""Reading a YAML file of options, with an error for what YAML itself would misread or never finish."""

import re
from pathlib import Path
from typing import Any

import yaml

from umbel.data.cells import MAX_DEPTH
from umbel.data.files import read_text

_MOST_VALUES, _MOST_BYTES = 100_000, 2**20
# What a backslash makes of LaTeX or of a Windows path between double quotes
_ESCAPED_BY_MISTAKE = re.compile(
    r"[\0\a\b\v\f\x1b\x85\u2028\u2029]|\r(?!\n)|\t(imes|ext|heta|frac|riangle|ilde|(an|au|o)\b)|\n(eq|abla|otin)\b"
)
_PATH_OPTION = re.compile("_dir|_path|dataset_name|checkpoint$")


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, name: str) -> None:
        super().__init__(text)
        self.name, self._depth = name, 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}  # with aliases spelt out: the values, and their depth

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, self._depth = self.peek_event().start_mark, self._depth + 1
        node: Any = super().compose_node(parent, index) if self._depth <= MAX_DEPTH else None
        self._depth -= 1
        keys = [key for key, _ in node.value] if isinstance(node, yaml.MappingNode) else []
        children = [each for pair in node.value for each in pair] if keys else []
        children = node.value if isinstance(node, yaml.SequenceNode) else children
        sizes = [self._sizes.get(each, (0, 0)) for each in children]
        size = self._sizes[node] = 1 + sum(each[0] for each in sizes), 1 + max((each[1] for each in sizes), default=0)

        problem, names = None, set()
        if node is None or size[0] > _MOST_VALUES or size[1] > MAX_DEPTH or node is parent:
            problem = f"This holds over {_MOST_VALUES:,} values or {MAX_DEPTH} levels, with its aliases. Simplify it."
        elif getattr(node, "style", None) == '"' and _has_mistake(node.value, str(getattr(index, "value", ""))):
            problem = "Between double quotes, a backslash makes a control character. Use single quotes."
        for key in (key for key in keys if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if (name := key.value if parent else key.value.replace("-", "_")) in names:
                mark, problem = key.start_mark, f"The key {key.value!r} comes twice. Remove one."
            names.add(name)
        if problem:
            raise ValueError(f"{self.name}, line {mark.line + 1}: {problem}")
        return node


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
# YAML 1.1 takes 1e-7 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def _has_mistake(text: str, key: str) -> bool:
    is_path = _PATH_OPTION.search(key) or re.match(r"[A-Za-z]:[\t\n]", text)
    return bool(_ESCAPED_BY_MISTAKE.search(text) or (is_path and not text.isprintable()))


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options as YAML reads them, and the same with each number or word as it was written."""
    if not (path := path.expanduser()).is_file():
        raise FileNotFoundError(f"There is no config file {path}. Give its path from {Path.cwd()}, or in full.")
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} has over {_MOST_BYTES:,} bytes, which no config needs. Is it the data?")
    try:
        loader = _Loader(read_text(path), str(path))
        root = loader.get_single_node()
        options = (root and loader.construct_document(root)) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"The config file is not valid YAML: {error}") from error
    if not isinstance(options, dict):
        raise ValueError(f"{path} holds {options!r:.80}. Put an `option: value` on each line.")
    return {str(name): value for name, value in options.items()}, _as_written(root) if options else {}


def _as_written(node: Any, depth: int = 0) -> Any:
    if isinstance(node, yaml.ScalarNode) or depth > 1:
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [_as_written(each, depth + 1) for each in node.value]
    return {key.value: _as_written(value, depth + 1) for key, value in node.value}
