"""Running `umbel generate` from flags or YAML."""

import json
import tempfile
import zlib
from collections.abc import Iterator, Sequence, Sized
from contextlib import ExitStack, closing
from itertools import chain, islice, repeat
from typing import Any

from transformers.utils.logging import tqdm

from umbel.data.rows import all_rows
from umbel.episodes.agent import Agent, empty_prompt
from umbel.report.jsonl import plain
from umbel.report.text import visible
from umbel.rewards import GroupJudge
from umbel.rollouts.groups import whole_groups
from umbel.rollouts.rollouts import Rollouts
from umbel.scripts.episodes import episode_keywords, open_agent
from umbel.scripts.eval.evaluator import load_rollouts
from umbel.scripts.eval.options import EvalConfig
from umbel.scripts.eval.recorded import follow_record
from umbel.scripts.generate.options import GenerateArguments, parse_options
from umbel.scripts.generate.output import Output
from umbel.scripts.generate.rows import output_rows
from umbel.scripts.inputs import load_rewards, may_read_images
from umbel.scripts.mistakes import exiting_on_mistakes
from umbel.scripts.model_config import ModelConfig
from umbel.scripts.rewards import columns_read_by
from umbel.scripts.sources import load_datasets
from umbel.utils.secrets import mask_secrets

_SETTINGS = (
    *("num_generations", "temperature", "eval_temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed"),
    *("max_completion_length", "reward_weights", "pass_reward", "pass_threshold", "chat_template_kwargs"),
    *("generation_kwargs", "max_prompt_length", "max_image_pixels", "vllm_structured_outputs_regex", "episode_history"),
    *("max_turn_length", "max_tool_calling_iterations", "max_tool_result_length"),
)


def run_generation(arguments: Sequence[str] | None = None) -> None:
    """Read the options, and write the samples. A mistake in the options ends the program with its message alone."""
    with exiting_on_mistakes(), tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        run, model, config = parse_options(arguments, folder)
        ranks, rewards = config.ranks, load_rewards(run)
        options = vars(run) | vars(model) | {name: getattr(config, name) for name in _SETTINGS}
        del options["num_problems"], options["output"], options["dataset_name"]  # The rows have a checksum instead.
        output: Any = ranks.run(lambda: Output(str(run.output), mask_secrets(options)) if ranks.is_main else None)
        if ranks.is_main:
            stack.callback(output.close)
        dataset, _ = load_datasets(run, False, columns_read_by(rewards), may_read_images(model))
        rows = islice(repeat({"prompt": empty_prompt()}) if dataset is None else all_rows(dataset), run.num_problems)
        done = ranks.from_main(lambda: output.progress["done"] if ranks.is_main else 0)
        checksum = ranks.from_main(lambda: _checksum(islice(rows, done), 0))
        ranks.run(lambda: output.require_rows(checksum) if ranks.is_main else None)

        def batches() -> Iterator[list[Any]]:
            while batch := ranks.from_main(lambda: list(islice(rows, config.eval_rows_at_once))):
                yield batch

        truncated, first = 0, next(waiting := batches(), [])
        if not first and not done:
            raise ValueError(f"{run.dataset_name} has no rows to sample for.")
        format_row, notes = follow_record(run, model, config)
        if ranks.is_main and (notes := notes + [f"Continuing after {done:,} rows."] * bool(done)):
            print(visible("\n".join(notes)))
        agent = stack.enter_context(open_agent(episode_keywords(run), config))
        rollouts = stack.enter_context(closing(_rollouts(run, model, config, dataset, rewards, agent)))
        total = min(filter(None, [isinstance(dataset, Sized) and len(dataset), run.num_problems]), default=None)
        is_quiet = config.disable_tqdm or not ranks.is_main
        progress = stack.enter_context(tqdm(total=total, initial=done, unit="row", disable=is_quiet))
        for batch in chain([first] * bool(first), waiting):
            prompts = [format_row(row, number) for number, row in enumerate(batch, done)]
            infos = rollouts.evaluate(list(enumerate(prompts, done)), config.eval_group_size, iter)
            groups = whole_groups(ranks, infos, is_wanted=ranks.is_main)
            done, checksum = done + len(batch), _checksum(batch, checksum)
            parts = zip(prompts, infos, (group.samples for group in groups), strict=False)
            written = (row for part in parts for row in output_rows(*part, run, rollouts))
            ranks.run(lambda: output.append(written, done, checksum) if ranks.is_main else None)  # noqa: B023
            progress.update(len(batch))
            truncated += sum(not info.finished for group in infos for info in group)
        ranks.run(lambda: output.finish() if ranks.is_main else None)
    if ranks.is_main:
        print(visible(f"Wrote {output.progress['rows']:,} rows for {done:,} source rows to {run.output}."))
        if truncated:
            fate = (
                "Filter them out by `finished` before training." if run.keep == "all" else "None of them was written."
            )
            print(f"{truncated:,} of the new completions were truncated at the length limit. {fate}")


def _checksum(rows: Any, value: int) -> int:
    for row in rows:
        value = zlib.crc32(json.dumps(plain(row)).encode(), value)
    return value


def _rollouts(
    run: GenerateArguments,
    model: ModelConfig,
    config: EvalConfig,
    dataset: Any,
    rewards: list[Any],
    agent: Agent | None,
) -> Rollouts:
    """Load the model. Passes are counted if the options need them, or if a single reward can decide them."""
    count = len(rewards) + len(agent.reward_names if agent else ())
    if not count and (run.keep != "all" or run.needs_passes):
        raise ValueError("`--keep` and `--pass_rate_range` choose by reward. Give `--reward_funcs` or `--environment`.")
    decides_passes = count == 1 and not any(isinstance(each, GroupJudge) for each in rewards)
    config.pass_k = [1] if run.needs_passes or config.pass_reward or decides_passes else None
    return load_rollouts(model, config, [dataset], rewards, agent)
