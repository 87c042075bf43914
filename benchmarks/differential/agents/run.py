"""Check that Umbel and TRL produce the same episodes and the same update, with tiny models and greedy decoding.

Loss masks are not compared directly, but they determine the update and the length metrics, which are.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.differential.agents.cases import CASES, Case
from benchmarks.differential.agents.models import save_players
from benchmarks.differential.run import TOLERANCE, agree
from tests.support.models import relative_error

EXACT = ("prompts", "messages", "ids", "environments", "sequences")


def observations(library: str, python: str, folder: Path, names: list[str]) -> dict:
    command = [python, "-m", "benchmarks.differential.agents.worker", library, str(folder), *names]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        sys.exit(f"{library} failed:\n{done.stderr[-3000:]}")
    return torch.load(folder / f"{library}.pt")


def differences(ours: dict, theirs: dict) -> dict[str, tuple]:
    """Map each quantity that differs to the first pair of differing values, as (Umbel's, TRL's)."""
    if "error" in ours or "error" in theirs:
        return {"error": (ours.get("error"), theirs.get("error"))}
    found = {}
    for name in EXACT:
        if (mine := ours.get(name, [])) != (peers := theirs.get(name, [])):
            pairs = (pair for pair in zip(mine, peers, strict=False) if pair[0] != pair[1])
            found[name] = next(pairs, (f"{len(mine)} of them", f"{len(peers)} of them"))
    for name, values in theirs["metrics"].items():
        mine = ours["metrics"].get(name)
        if not agree(mine and numbers(mine), numbers(values)):
            found[name] = mine, values
    if not relative_error(ours["update"], theirs["update"]) < TOLERANCE:
        found["update"] = tuple(f"a norm of {each['update'].norm():.4g}" for each in (ours, theirs))
    return found


def numbers(values: list) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)


def report(name: str, case: Case, ours: dict, theirs: dict) -> bool:
    found = differences(ours, theirs)
    unexpected = {what: pair for what, pair in found.items() if not what.startswith(case.exempt)}
    problems = [f"{what}: Umbel has {mine!s:.400}, and TRL {peer!s:.400}" for what, (mine, peer) in unexpected.items()]
    if "error" not in found and case.shows not in f"{theirs.get('prompts')}{theirs.get('messages')}{theirs['text']}":
        problems.append(f"The model did not play as the case needs: there is no {case.shows!r}.")
    if case.differs and not found:
        problems.append("The difference that was expected has gone.")
    error = "       " if "error" in found else f"{relative_error(ours['update'], theirs['update']):.1e}"
    print(f"{'FAIL' if problems else 'ok  '} {error}  {name}{case.differs and f'. On purpose: {case.differs}'}")
    for problem in problems:
        print(f"{'':14}{problem}")
    return not problems


def compare(trl_python: str, folder: Path, names: list[str]) -> bool:
    save_players(folder)
    ours, theirs = (observations(*side, folder, names) for side in (("umbel", sys.executable), ("trl", trl_python)))
    passed = [report(name, CASES[name], ours[name], theirs[name]) for name in names]
    on_purpose = sum(bool(CASES[name].differs) for name in names)
    print(f"\n{len(names)} cases with tools or environments; {passed.count(False)} fail,", end=" ")
    print(f"and {on_purpose} are meant to differ.")
    return all(passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="the Python of an environment that has TRL")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(not compare(arguments.trl_python, Path(temporary), arguments.cases))
