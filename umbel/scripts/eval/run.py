"""A whole evaluation from flags or YAML."""

import gc
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import AutoConfig
from transformers.utils import find_adapter_config_file

from umbel.data.rows import all_rows
from umbel.episodes.agent import empty_prompt
from umbel.report.text import visible
from umbel.rollouts.episodes import build_agent
from umbel.rollouts.rewards import RewardSource
from umbel.scripts.arguments import ScriptArguments
from umbel.scripts.episodes import episode_keywords
from umbel.scripts.eval.evaluator import Outcome, evaluate_model
from umbel.scripts.eval.options import EvalArguments, EvalConfig, parse_options
from umbel.scripts.eval.recorded import follow_record
from umbel.scripts.eval.result import result_of
from umbel.scripts.eval.table import as_table
from umbel.scripts.inputs import load_rewards, may_read_images
from umbel.scripts.mistakes import exiting_on_mistakes
from umbel.scripts.model_config import ModelConfig, get_quantization_config, load_options
from umbel.scripts.rewards import columns_read_by
from umbel.scripts.sources import is_file, load_datasets
from umbel.utils.distributed import Ranks
from umbel.utils.files import write_atomically
from umbel.utils.secrets import mask_known


def run_evaluation(arguments: Sequence[str] | None = None) -> None:
    """Read the options, evaluate, and print the result. A mistake in them ends the program with its message alone."""
    for engine in ("FSDP", "DEEPSPEED"):  # sampling needs the whole model, whatever accelerate's config says
        os.environ.pop(f"ACCELERATE_USE_{engine}", None)
    with exiting_on_mistakes(), tempfile.TemporaryDirectory() as folder:
        run, model, config = parse_options(arguments, folder)
        _check(run, model, config)
        rewards, episodes = load_rewards(run), episode_keywords(run)
        rows, notes = follow_record(run, model, config, _rows(run, model, config, rewards))
        if notes and config.process_index == 0:
            print(visible("\n".join(notes)))
        outcomes = [_evaluate(model, "model", config, rows, rewards, episodes)]
        try:
            if run.baseline:
                _write(result_of(run, config, len(rows), outcomes), run, config)  # it is kept if the baseline fails
                baseline = replace(model, model_name_or_path=run.baseline, model_revision=None)
                outcomes.append(_evaluate(baseline, "baseline", config, rows, rewards, episodes))
        finally:
            result = result_of(run, config, len(rows), outcomes)
            if config.process_index == 0:
                print(as_table(result))
        if _write(result, run, config):
            print(visible(f"\nThe result is in {run.output}."))


def _check(run: EvalArguments, model: ModelConfig, config: EvalConfig) -> None:
    """What would otherwise show only after the first model's evaluation."""
    if not model.model_name_or_path:
        raise ValueError("There is no model to evaluate. Name one with `--model_name_or_path`.")
    if not run.dataset_name and not (run.environment and run.num_problems):
        raise ValueError("There are no problems. Give `--dataset_name`, or `--environment` and `--num_problems`.")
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


def _rows(run: EvalArguments, model: ModelConfig, config: EvalConfig, rewards: list[RewardSource]) -> list[Any]:
    if run.dataset_name and not is_file(run.dataset_name):  # the rows of `dataset_name` are read as training's
        run = replace(run, dataset_train_split=run.dataset_test_split)
        run.dataset_test_split = ScriptArguments.dataset_test_split
    dataset, _ = load_datasets(run, False, columns_read_by(rewards), may_read_images(model))
    if dataset is None:
        return [{"prompt": empty_prompt()} for _ in range(run.num_problems or 0)]
    ranks = Ranks(config.process_index, config.world_size, config.device)
    if not (rows := ranks.from_main(lambda: list(islice(all_rows(dataset), run.num_problems)))):  # a stream may differ
        raise ValueError(f"{run.dataset_name} has no rows to evaluate on.")
    return rows


def _evaluate(
    model: ModelConfig,
    role: str,
    config: EvalConfig,
    rows: list[Any],
    rewards: list[RewardSource],
    episodes: dict[str, Any],
) -> Outcome:
    args = config.for_evaluation()
    args.model_init_kwargs = dict(config.model_init_kwargs or {}) | load_options(model)  # type: ignore[arg-type]
    name = str(model.model_name_or_path)
    agent = build_agent(episodes.get("tools"), episodes.get("environment_factory"), episodes.get("harness"), args)
    try:
        if not rewards and not (agent and agent.reward_names):
            raise ValueError("There is no reward to tell a pass by. Give `--reward_funcs`, or `--environment`.")
        outcome = evaluate_model(name, role, args, rows, rewards, agent, get_quantization_config(model))
    finally:
        if agent:
            agent.close()
    gc.collect()  # so that the next model has this one's memory
    if not outcome.tallies:
        raise ValueError(f"No completion of {name} got a reward to tell a pass by. Make the reward return a number.")
    return outcome


def _write(result: dict[str, Any], run: EvalArguments, config: EvalConfig) -> bool:
    if not run.output or config.process_index:
        return False
    write_atomically(Path(run.output), json.dumps(mask_known(result), indent=1) + "\n")
    return True
