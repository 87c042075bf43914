"""Running `umbel eval` from flags or YAML."""

import gc
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.utils import find_adapter_config_file

from umbel.report.text import visible
from umbel.rollouts.rewards import RewardSource
from umbel.scripts.episodes import episode_keywords, open_agent
from umbel.scripts.eval.evaluator import Outcome, evaluate_model
from umbel.scripts.eval.options import EvalArguments, EvalConfig, parse_options
from umbel.scripts.eval.problems import Problems, load_problems
from umbel.scripts.eval.result import document_of, result_of
from umbel.scripts.eval.sweep import saved_models
from umbel.scripts.eval.table import as_tables
from umbel.scripts.inputs import load_rewards
from umbel.scripts.mistakes import exiting_on_mistakes
from umbel.scripts.model_config import ModelConfig
from umbel.utils.files import write_atomically
from umbel.utils.secrets import mask_known


def run_evaluation(arguments: Sequence[str] | None = None) -> None:
    """Read the options, evaluate, and print the result. A mistake in them ends the program with its message alone."""
    with exiting_on_mistakes(), tempfile.TemporaryDirectory() as folder:
        runs, model, config = parse_options(arguments, folder)
        for run in runs:
            _check(run, model, config)
        run, name, ranks = runs[0], str(model.model_name_or_path), config.ranks
        # A run that is still training may save a checkpoint between the listings of two ranks.
        steps, notes = ranks.from_main(lambda: saved_models(name)) if run.all_checkpoints else ({name: None}, [])
        models = [replace(model, model_name_or_path=each) for each in steps]
        rewards, episodes = load_rewards(*runs), episode_keywords(run)
        datasets = [load_problems(each, models[-1], config, rewards) for each in runs]
        notes += dict.fromkeys(note for each in datasets for note in each.notes)
        if notes and ranks.is_main:
            print(visible("\n".join(notes)))

        roles = [(f"model {each.model_name_or_path}" if run.all_checkpoints else "model", each) for each in models]
        if run.baseline:
            roles.append(("baseline", replace(model, model_name_or_path=run.baseline, model_revision=None)))
        outcomes: list[list[Outcome]] = []
        results: list[dict[str, Any]] = []
        try:
            for role, each in roles:
                outcomes.append(_evaluate(each, role, config, datasets, rewards, episodes))
                results = _results(run, config, datasets, list(steps.values()), outcomes)
                if run.output and ranks.is_main:  # These results are kept if a later model fails.
                    document = document_of(results, len(runs) > 1 or run.all_checkpoints or bool(run.breakdown_column))
                    write_atomically(Path(run.output), json.dumps(mask_known(document), indent=1) + "\n")
        finally:
            if results and ranks.is_main:
                print(as_tables(mask_known(results)))
        if run.output and ranks.is_main:
            print(visible(f"\nThe result is in {run.output}."))


def _results(
    run: EvalArguments,
    config: EvalConfig,
    datasets: list[Problems],
    steps: list[int | None],
    outcomes: list[list[Outcome]],
) -> list[dict[str, Any]]:
    """Return a result for each dataset and each model so far. `outcomes` is by model, and the baseline comes last."""
    results = []
    for problems, own in zip(datasets, zip(*outcomes, strict=True), strict=True):
        baseline = own[len(steps) :] if run.baseline else own[:1]
        for outcome, step in zip(own, steps, strict=False):
            compared = [outcome, *(each for each in baseline if each is not outcome)]
            results.append(result_of(run, config, problems, compared, step))
    return results


def _check(run: EvalArguments, model: ModelConfig, config: EvalConfig) -> None:
    """Raise for the mistakes that would otherwise show only after the first model has been evaluated."""
    if not model.model_name_or_path:
        raise ValueError("There is no model to evaluate. Name one with `--model_name_or_path`.")
    if not run.dataset_name and not (run.environment and run.num_problems):
        raise ValueError("There are no problems. Give `--dataset_name`, or `--environment` and `--num_problems`.")
    if run.breakdown_column is not None and not run.dataset_name:
        raise ValueError("`--breakdown_column` names a column, but there are no rows. Give `--dataset_name`.")
    if run.baseline:
        try:
            adapter = find_adapter_config_file(run.baseline)
            base = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"] if adapter else run.baseline
            AutoConfig.from_pretrained(base, trust_remote_code=config.trust_remote_code)
        except (OSError, ValueError) as error:
            raise ValueError(f"The baseline {run.baseline!r} cannot be loaded: {error}") from error
    if run.output:
        path = Path(run.output).absolute()
        above = next(each for each in path.parents if each.exists())
        if path.is_dir() or not above.is_dir() or not os.access(path if path.exists() else above, os.W_OK):
            raise OSError(f"The result cannot be written to {run.output}. Name another file with `--output`.")
        if run.dataset_name and path.resolve() == Path(run.dataset_name).resolve():
            raise ValueError("`--output` would overwrite the data. Name another file.")


def _evaluate(
    model: ModelConfig,
    role: str,
    config: EvalConfig,
    datasets: list[Problems],
    rewards: list[RewardSource],
    episodes: dict[str, Any],
) -> list[Outcome]:
    with open_agent(episodes, config) as agent:
        if not rewards and not (agent and agent.reward_names):
            raise ValueError("There is no reward that decides a pass. Give `--reward_funcs`, or `--environment`.")
        outcomes = evaluate_model(model, role, config, datasets, rewards, agent)
    gc.collect()  # so that the next model has this one's memory
    for problems, outcome in zip(datasets, outcomes, strict=True):
        if not outcome.tallies:
            where = f" on {problems.name}" if len(datasets) > 1 else ""
            raise ValueError(
                f"No completion of {model.model_name_or_path} got a reward that decides a pass{where}. Make the reward "
                "return a number."
            )
    return outcomes
