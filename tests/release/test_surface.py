"""A program written against a release keeps working: a name or a default changes only if CHANGELOG.md says so."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.release import surface
from tests.release.runs import RELEASES

CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def pinned(request):
    return json.loads((request.param / "surface.json").read_text())


def is_gone(name):
    module, _, member = name.rpartition(".")
    return member not in getattr(sys.modules.get(module), "__all__", [member])


def unlisted(names):
    """The changelog may leave out a name's module, but not its class. `*.name` stands for a member of any class.

    The name of a class that was removed also stands for its members.
    """

    def is_listed(name):
        short = re.sub(r"^(umbel[.])([a-z_]+[.])*", "", name)
        owner = short.partition(".")[0]
        owners = (
            name.removesuffix(short) + owner,
            owner if is_gone(name.removesuffix(short) + owner) else name,
            name,
            short,
            re.sub(r"^\w+\.", "*.", short),
        )
        return any(f"`{each}`" in CHANGELOG for each in owners)

    return sorted(name for name in names if not is_listed(name))


def breaks(old, new):
    """Whether some call that fitted the `old` parameters fails, or means something else, under the `new`."""
    old, new = (
        [re.sub(r"^([.]{3}|[*]{2}).*", r"\1", each) for each in given] for given in (old, new)
    )  # no call names these
    new = [name if (name := each.partition("=")[0]) in old else each for each in new]  # a default may be added
    positional = [each for each in old if not each.startswith("*")]
    added = [each for each in new if each not in old]
    is_optional = ("=" in each or each.startswith(("...", "**")) for each in added)
    return new[: len(positional)] != positional or not set(old) <= set(new) or not all(is_optional)


def test_no_name_is_gone_and_no_call_breaks(pinned):
    old, new = pinned["signatures"], surface.signatures()
    assert unlisted(name for name in old if name not in new or (old[name] and breaks(old[name], new[name] or []))) == []


def test_every_field_keeps_its_default(pinned):
    new, fields = surface.fields(), pinned["fields"]
    changed = [
        f"{config}.{name}" for config, old in fields.items() for name in old if new[config].get(name) != old[name]
    ]
    assert unlisted(name for name in changed if not name.endswith(".torch_compile")) == []  # it keeps the update


def test_no_flag_is_gone(pinned):
    new = surface.flags()
    assert [
        (command, flag) for command, old in pinned["flags"].items() for flag in old if flag not in new[command]
    ] == []


def test_the_changelog_excuses_only_the_names_that_it_lists():
    assert unlisted(["umbel.GRPOTrainer.train", "umbel.scripts.TrlParser"]) == [
        "umbel.GRPOTrainer.train",
        "umbel.scripts.TrlParser",
    ]


@pytest.mark.parametrize(
    ("new", "is_broken"),
    [
        (["a", "b=1", "d=3", "*e=4", "*c=2"], False),
        (["a=0", "b=1", "*c=2"], False),
        (["a", "*c=2"], True),
        (["a", "b=2", "*c=2"], True),
        (["a", "d=3", "b=1", "*c=2"], True),
        (["a", "b=1", "*c=2", "*d"], True),
        (["a", "b=1", "*renamed=2"], True),
    ],
)
def test_only_additions_pass(new, is_broken):
    assert breaks(["a", "b=1", "*c=2"], new) == is_broken
