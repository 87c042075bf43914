"""Train a tiny model of each causal and image-text type in transformers for one step, and compare with the oracle.

The rows contain only text. The exit status is 1 if any model trains or samples incorrectly without raising an error.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import resource
import sys
import time
import warnings
from multiprocessing.connection import Connection

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs refer to other configs on the Hub

import torch
import transformers

from benchmarks.architectures.check import CLASSES, Outcome, Verdict, try_architecture

SECONDS, MOST_BYTES = 120, 6 * 2**30


def in_own_process(model_type: str, verbose: bool) -> Verdict:
    """Check one model type in a forked process, so that it cannot hang the sweep or affect the next type.

    Forking avoids importing the libraries again.
    """
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_work, args=(model_type, verbose, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(SECONDS) else Verdict(Outcome.FAILING, f"it took more than {SECONDS} s")
    except EOFError:
        return Verdict(Outcome.FAILING, "its process died")
    finally:
        process.kill()
        process.join()


def _work(model_type: str, verbose: bool, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    pipe.send(try_architecture(model_type, verbose))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", metavar="model_type", help="by default, all")
    parser.add_argument("--verbose", action="store_true", help="print each error's traceback")
    options = parser.parse_args()
    if unknown := set(options.model_types) - CLASSES.keys():
        parser.error(f"transformers has no causal or image-text model of type {', '.join(sorted(unknown))}")

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.basicConfig(handlers=[logging.NullHandler()])
    transformers.logging.disable_default_handler()
    transformers.logging.enable_propagation()
    transformers.logging.disable_progress_bar()
    try_architecture("llama")  # so that lazy imports happen once, before forking
    gc.freeze()

    found: dict[Outcome, list[str]] = {outcome: [] for outcome in Outcome}
    print("| Type | Outcome | Update's error | Seconds | Why |\n|---|---|---|---|---|", flush=True)
    for model_type in options.model_types or sorted(CLASSES):
        start = time.perf_counter()
        outcome, why, error = in_own_process(model_type, options.verbose)
        cells = model_type, outcome.value, "" if error is None else f"{error:.0e}", f"{time.perf_counter() - start:.1f}"
        print(f"| {' | '.join(cells)} | {why} |", flush=True)
        found[outcome].append(model_type)

    print(f"\nOn transformers {transformers.__version__}:\n\n| Outcome | Count | Types |\n|---|---|---|")
    for outcome, names in found.items():
        print(f"| {outcome.value} | {len(names)} | {', '.join(names)} |")
    sys.exit(bool(found[Outcome.WRONG]))


if __name__ == "__main__":
    main()
