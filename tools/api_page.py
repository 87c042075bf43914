"""Writes docs/api.md from the docstrings: `make docs`.

Annotations are taken as the source spells them, since their reprs differ between versions of Python and of libraries.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap
from functools import cache, cached_property
from pathlib import Path

from umbel import BaseConfig, BaseTrainer

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ("umbel", "umbel.rewards", "umbel.losses", "umbel.generation", "umbel.report")
# The sections for the names of `umbel` itself, by where each is defined. Trainers and their configs come before these.
TOPICS = {
    "A loop of your own": ("umbel.learning.learner", "umbel.rollouts"),
    "Steps and evaluations": ("umbel.trainers", "umbel.learning"),
    "Samples": ("umbel.types", "umbel.transcript"),
    "Agents": ("umbel.episodes",),
    "Scripts": ("umbel",),
}
FROM_TRAINER = ("train", "save_model", "create_model_card")  # Umbel's other overrides are called only by Trainer
PARTS = {"Args": "Arguments", "Attributes": "Attributes", "Returns": "Returns", "Yields": "Yields", "Raises": "Raises"}
WIDTH = 100
OPENING = """# API reference

`make docs` writes this page from the docstrings. Trainers also have the methods of `transformers.Trainer`, and their
configs' fields are under [options](options.md).
"""


@cache
def public_names():
    """Each public class and function, with the modules that export it. The first is the nearest to its definition."""
    found = {}
    for module in map(importlib.import_module, reversed(MODULES)):
        for value in (getattr(module, name) for name in module.__all__):
            if not inspect.ismodule(value):
                found.setdefault(value, []).append(module.__name__)
    return found


@cache
def definition(value):
    return ast.parse(f"if True:\n{textwrap.indent(inspect.getsource(value), ' ')}").body[0].body[0]


def docstring(value):
    """As it is written. `__doc__` may be inherited, or made up by `dataclass` or `NamedTuple`."""
    return ast.get_docstring(definition(value)) or ""


def is_ours(value):
    return getattr(value, "__module__", "").startswith("umbel.")


def is_config(value):
    return inspect.isclass(value) and issubclass(value, BaseConfig)


def own_classes(kind):
    """`kind`, and those of Umbel's bases that have no entry of their own and belong to no other base's."""
    covered = {each for base in kind.__mro__[1:] if base in public_names() for each in base.__mro__}
    return [base for base in kind.__mro__ if is_ours(base) and base not in covered]


def function_of(member):
    if isinstance(member, property):
        return member.fget
    return member.func if isinstance(member, cached_property) else getattr(member, "__func__", member)


def members(kind):
    """Its methods and properties by name. An override counts only if it has a docstring of its own."""
    own, found = own_classes(kind), {}
    for name, member in (item for base in own for item in vars(base).items()):
        function = function_of(member)
        if (name.startswith("_") and name != "__call__") or not (inspect.isfunction(function) and is_ours(function)):
            continue
        others = [base for base in kind.__mro__ if base not in own and name in vars(base)]
        if not others or (docstring(function) and (name in FROM_TRAINER or all(map(is_ours, others)))):
            found[name] = found[name] if name in found and docstring(function_of(found[name])) else member
    return found


def annotations(value):
    """Of a function's parameters and "return", or of the fields of a class."""
    if inspect.isclass(value):
        lines = (line for base in reversed(value.__mro__) if is_ours(base) for line in definition(base).body)
        nodes = {line.target.id: line.annotation for line in lines if isinstance(line, ast.AnnAssign)}
    else:
        node = definition(value)
        nodes = {each.arg: each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        nodes["return"] = node.returns
    texts = {name: re.sub(r"'([A-Z]\w+)'", r"\1", ast.unparse(node)) for name, node in nodes.items() if node}
    return {name: re.sub(r"^TupleView\[(.*)]$", r"\1", text) for name, text in texts.items()}  # as it is read


def parameters(value):
    """Of a function, a dataclass or a named tuple."""
    types, spelled = annotations(value), []
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    made = {field.name: field.default_factory() for field in fields if callable(field.default_factory)}
    for each in inspect.signature(value).parameters.values():
        if each.name in ("self", "cls"):
            continue
        if each.kind is each.KEYWORD_ONLY and not any(text.startswith("*") for text in spelled):
            spelled.append("*")
        text = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name
        text += f": {types[each.name]}" if each.name in types else ""
        default = made.get(each.name, each.default)
        spelled.append(text if default is each.empty else f"{text} = {getattr(default, '__name__', repr(default))}")
    return spelled


def constructor(kind):
    """What holds the parameters of `kind(…)`, or None if they are a base's or there are none."""
    for base in own_classes(kind):
        if "__dataclass_fields__" in vars(base) or "_fields" in vars(base):
            return base
        if "__init__" in vars(base):
            return base.__init__
    return None


def code(head, listed=None, tail=""):
    line = head + ("" if listed is None else f"({', '.join(listed)})") + tail
    if listed and len(line) > WIDTH:
        line = "\n".join([f"{head}(", *(f"    {each}," for each in listed), f"){tail}"])
    return f"```python\n{line}\n```"


def function_code(name, function):
    head, returns = "async " * inspect.iscoroutinefunction(function) + name, annotations(function).get("return")
    return code(head, parameters(function), f" -> {returns}" if returns else "")


def prose(text):
    """One line of Markdown, in which only code spans and the manual's pages are marked up."""
    pieces = re.split(r"(`[^`]*`)", " ".join(text.split()))
    for place in range(0, len(pieces), 2):
        plain = re.sub(r"[\\*<$]|(?<!\w)_", r"\\\g<0>", pieces[place])
        pieces[place] = re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", plain)
    return "".join(pieces)


def entries(block):
    """The names and the text of each entry of a part such as "Args:"."""
    lines = re.split(r"\n(?=\S)", textwrap.dedent(block.partition("\n")[2]))
    return [(names.split(", "), text) for names, _, text in (line.partition(": ") for line in lines)]


def blocks(text):
    """The paragraphs of a docstring, each with its heading if it is a part such as "Args:"."""
    for block in filter(None, text.split("\n\n")):
        heading = block.partition(":\n")[0]
        yield heading if heading in PARTS else None, block


def markdown(text):
    for heading, block in blocks(text):
        if heading in ("Args", "Attributes", "Raises"):
            items = (f"- {', '.join(f'`{name}`' for name in names)}: {prose(text)}" for names, text in entries(block))
            yield "\n".join([f"{PARTS[heading]}:\n", *items])
        elif heading:
            yield f"{PARTS[heading]}: {prose(block.partition(':')[2])}"
        elif block.startswith(" "):
            yield f"```text\n{textwrap.dedent(block)}\n```"
        else:
            yield "\n".join(map(prose, re.split(r"\n(?=- |\d\. )", block)))  # a list keeps its lines


def link(value):
    return f"[`{value.__name__}`](#{value.__name__.lower()})"


def lineage(kind):
    """Its nearest base that a reader can look up."""
    bases = [base for base in kind.__mro__[1:] if base not in own_classes(kind)]
    if base := next((each for each in bases if each in public_names()), None):
        return f"Extends {link(base)}."
    package, name = bases[0].__module__.partition(".")[0], bases[0].__name__
    if issubclass(kind, Exception):
        return f"Extends `{name}`."
    return f"Extends `{package}.{name}`." if package == "transformers" else ""


def class_entry(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    has_options = any("help" in field.metadata for field in fields)
    if not has_options and (maker := constructor(kind)):
        yield code(kind.__name__, parameters(maker))
    yield lineage(kind) + (" Its fields are under [options](options.md)." if is_config(kind) else "")
    yield from markdown(docstring(kind))
    if has_options and not is_config(kind):
        yield "| Field | Default | Meaning |\n|---|---|---|\n" + "\n".join(map(field_row, fields))
    for name, member in members(kind).items() if kind is BaseConfig or not is_config(kind) else ():
        function = function_of(member)
        if isinstance(member, property | cached_property):
            yield f"**`{kind.__name__}.{name}`**: `{annotations(function).get('return', 'Any')}`"
        else:
            is_abstract = name in getattr(kind, "__abstractmethods__", ())
            note = " (abstract)" if is_abstract else " (class method)" if isinstance(member, classmethod) else ""
            yield from (f"**`{kind.__name__}.{name}`**{note}", function_code(name, function))
        yield from markdown(docstring(function))


def field_row(field):
    default = field.default_factory() if callable(field.default_factory) else field.default
    cells = f"`{field.name}`", "" if default is dataclasses.MISSING else f"`{default!r}`", prose(field.metadata["help"])
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def entry(value):
    name, (_, *further) = value.__name__, public_names()[value]
    yield f"### {name}"
    if inspect.isclass(value):
        yield from class_entry(value)
    else:
        yield from (function_code(name, value), *markdown(docstring(value)))
    yield from (f"It is also `{module}.{name}`." for module in further)


def section_of(value):
    if (module := public_names()[value][0]) != "umbel":
        return module
    if inspect.isclass(value) and issubclass(value, BaseTrainer | BaseConfig):
        return "Configs" if is_config(value) else "Trainers"
    return next(title for title, packages in TOPICS.items() if value.__module__.startswith(packages))


def api_page():
    sections = {title: [] for title in ("Trainers", "Configs", *TOPICS, *MODULES[1:])}
    for value in sorted(public_names(), key=lambda value: value.__name__):
        sections[section_of(value)].append(value)
    index, parts = ["| Section | Import from | Names |\n|---|---|---|"], []
    for title, values in sections.items():
        anchor, module = title.lower().replace(".", "").replace(" ", "-"), title if title in MODULES else "umbel"
        index.append(f"| [{title}](#{anchor}) | `{module}` | {', '.join(map(link, values))} |")
        parts += [f"## {title}", prose(importlib.import_module(title).__doc__) if title in MODULES else ""]
        parts += [part for value in values for part in entry(value)]
    return "\n\n".join([OPENING + "\n" + "\n".join(index), *filter(None, parts)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(api_page(), encoding="utf-8")
