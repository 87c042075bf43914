"""What users' programs are written against: exported names, their signatures, the configs' fields and the flags."""

import dataclasses
import importlib
import inspect
import io
import pkgutil
import re
from contextlib import redirect_stdout, suppress

import umbel
from umbel.cli import main

COMMANDS = dict.fromkeys(["sft", "dpo", "kto", "grpo", "rloo", "distillation", "minillm", "eval"], "--help-all")
COMMANDS |= dict.fromkeys(["merge", "report", "serve", "check"], "--help")


def exported():
    found = (module.name for module in pkgutil.walk_packages(umbel.__path__, "umbel."))
    names = ["umbel", *(name for name in found if not re.search("__main__|triton|vllm.worker", name))]
    modules = map(importlib.import_module, names)
    return {f"{each.__name__}.{name}": getattr(each, name) for each in modules for name in getattr(each, "__all__", ())}


def parameters(function):
    """As `name`, `name=default`, and with a leading * for one that only a keyword can give."""

    def spelled(each):
        marks = {each.KEYWORD_ONLY: "*", each.VAR_POSITIONAL: "...", each.VAR_KEYWORD: "**"}
        default = "" if each.default is each.empty else f"={each.default!r}"
        return marks.get(each.kind, "") + each.name + re.sub(" at 0x[0-9a-f]+", "", default)

    return [spelled(each) for each in inspect.signature(function).parameters.values()]


def own_members(kind):
    """Those that Umbel defines, not those that come from another library."""
    return {name for base in kind.__mro__ if base.__module__.startswith("umbel") for name in vars(base)}


def signatures():
    """Of everything callable. Any other name has None."""
    found = {}
    for name, value in exported().items():
        found[name] = None
        is_ours = getattr(value, "__module__", "").startswith("umbel")
        if is_ours and not name.endswith("Config"):
            with suppress(ValueError):  # an exception class has none
                found[name] = parameters(value)
        for member in own_members(value) if is_ours and inspect.isclass(value) else ():
            each = getattr(value, member, None)
            is_field = member in getattr(value, "__dataclass_fields__", ())
            if not member.startswith("_") and not is_field:
                found[f"{name}.{member}"] = parameters(each) if inspect.isroutine(each) and callable(each) else None
    return found


def fields():
    """Each config's own, with their defaults."""
    configs = {name: value for name, value in exported().items() if name.endswith("Config")}
    return {
        name: {each.name: repr(each.default) for each in dataclasses.fields(kind) if each.name in own_members(kind)}
        for name, kind in configs.items()
    }


def flags():
    """Less those of `TrainingArguments`, which come and go with transformers."""
    from transformers import TrainingArguments

    theirs = {each.name for each in dataclasses.fields(TrainingArguments)}
    found = {}
    for command, flag in COMMANDS.items():
        with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
            main([command, flag])
        names = set(re.findall(r"^  (--[\w-]+)", text.getvalue(), re.MULTILINE))
        found[command] = sorted(name for name in names if name[2:].removeprefix("no_") not in theirs)
    return found


def surface():
    return {"signatures": signatures(), "fields": fields(), "flags": flags()}
