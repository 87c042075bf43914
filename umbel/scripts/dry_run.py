"""`--dry_run`: checking a training command's inputs and estimating its size, without loading any weights."""

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, TrainerState

from umbel.data.limit import LengthLimit
from umbel.data.reader import Reader
from umbel.data.rows import all_rows, is_stream
from umbel.data.scored_text import DroppingLimit
from umbel.data.survey import Survey
from umbel.episodes.agent import Agent, empty_prompt, with_prompt
from umbel.generation.engine.draft_count import StepCost
from umbel.learning.adapters import classifier_adapter, freezes_base
from umbel.learning.memory import MemoryPlan
from umbel.learning.models import Models
from umbel.learning.needs import Needs, quantized
from umbel.learning.policy import empty_policy, load_options
from umbel.learning.teacher import teachers_by_id
from umbel.modeling.target import Target
from umbel.report.text import as_number, visible
from umbel.rollouts.metrics import pass_column
from umbel.rollouts.prompts import ConfiguredEncoder
from umbel.rollouts.rollouts import Task
from umbel.scripts.arguments import RunArguments
from umbel.scripts.episodes import open_agent
from umbel.scripts.survey_text import short_summary
from umbel.trainers.base.source import RowSource, check_rows, check_train_dataset
from umbel.trainers.distillation import DistillationTrainer
from umbel.trainers.grpo.trainer import GRPOTrainer
from umbel.trainers.kto.config import KTOConfig
from umbel.trainers.preference.config import PreferenceConfig
from umbel.trainers.reward.trainer import pair_encoder
from umbel.trainers.rloo import RLOOTrainer
from umbel.trainers.sft.entries import Entries
from umbel.trainers.sft.template import set_template
from umbel.transcript import Transcript
from umbel.types import Completion, Sample
from umbel.utils.distributed import Ranks
from umbel.utils.memory import free_bytes, total_bytes
from umbel.utils.metrics import Metrics
from umbel.utils.models import base_model

_STREAMED_ROWS, _REWARDED_ROWS, _REPLY = 128, 2, "This is a dry run."
_TRAINING_FLOPS = 5e14  # the rate that training reached on an H100 in bf16


def dry_run(trainer_class: type, run: RunArguments, keywords: Mapping[str, Any]) -> None:
    """Print what training would do. `keywords` are the arguments that the trainer would get."""
    args, dataset = keywords["args"], keywords["train_dataset"]
    samples = run.goal == "prompts"
    with open_agent(keywords, args) if samples else nullcontext() as agent:
        check_train_dataset(dataset, args, _rows_per_rollout(args) if samples else 1)
        inputs: Any = {"datasets": [dataset], "samples": samples, "is_agent": bool(agent)}
        models = Models.load(keywords["model"], args, **inputs, loads_weights=False)
        task = _task(trainer_class, models, agent, keywords) if samples else None
        survey = Survey(task.encoder) if task else empty_survey(models, args, run.goal)
        check_rows(dataset, keywords["eval_dataset"], survey.encoder.check)
        if dataset is None or is_stream(dataset):
            rows = [{"prompt": empty_prompt()}] if dataset is None else list(islice(all_rows(dataset), _STREAMED_ROWS))
            rows = rows if run.needs_prompts else list(map(with_prompt, rows))
        else:
            rows = dataset
        (survey := Survey.of_some(rows, survey.encoder, survey.limit)).require_signal()
        if run.has_rows:
            print(short_summary(survey, None if is_stream(dataset) else len(rows)))
        for line in _try_rewards(run, task, agent, rows, keywords.get("reward_funcs") or []) if task else ():
            print(visible(line))
    policy, needs, plan = _plan(run, models, keywords)
    print(f"Memory plan:\n{plan}" if plan else "There is no GPU to plan for. Describe one with `--device_memory_gb`.")
    print(*_describe_size(run, args, dataset, survey, policy, needs), sep="\n")
    print("This was a dry run. It loaded no weights, and saved nothing.")


def empty_survey(models: Models, config: Any, goal: str) -> Survey:
    """Return a survey that encodes rows as the trainer for this goal does."""
    if config.trains_classifier:
        return Survey(pair_encoder(models, config, has_adapter=False), DroppingLimit(config, models.context))
    limit = LengthLimit(config, models.context)
    if goal == "imitation":
        set_template(models, config, has_adapter=False)
        entries = Entries(models, config)
        return Survey(entries.encoder, entries.row_limit)
    if goal == "pairs":
        return Survey(models.encoder(config, Reader("pairs"), limit), limit)
    if goal == "labels":
        return Survey(ConfiguredEncoder(models, config, samples=False, goal="labels"), limit)
    return Survey(ConfiguredEncoder(models, config))


def _task(trainer_class: type, models: Models, agent: Agent | None, keywords: Mapping[str, Any]) -> Task:
    """Build the run's episodes and rewards. Of a reward model, only the config is read."""
    args, rewards = keywords["args"], keywords.get("reward_funcs") or []
    if trainer_class in (GRPOTrainer, RLOOTrainer) and not rewards and not (agent and agent.reward_names):
        raise ValueError("There is no reward to learn from. Give `--reward_funcs`.")
    if trainer_class is DistillationTrainer and not (args.teacher_model_name_or_path or args.privileged_column):
        raise ValueError(
            "There is no teacher to learn from. Set `--teacher_model_name_or_path` or `--teacher_prompt_column`."
        )
    if names := [each for each in rewards if isinstance(each, str)]:
        for name in names:
            AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code)
        args, rewards = copy.copy(args), [each for each in rewards if not isinstance(each, str)]
        args.reward_weights = None
    task = Task.build(models, args, agent, rewards, None, samples=True)
    if not names:
        pass_column(args, task.rewards.names)
    return task


def _try_rewards(run: RunArguments, task: Task, agent: Agent | None, rows: Any, rewards: list[Any]) -> Iterator[str]:
    """Call the reward functions on a placeholder reply to the first rows, and describe the results."""
    if run.tools:
        yield "Tools: their schemas are valid, and they were not called."
    for name in (each for each in rewards if isinstance(each, str)):
        yield f"The reward model {name} was not loaded."
    if not task.rewards.given:
        return
    if not run.needs_prompts:
        yield "The rewards were not called, because they may need a real episode."
        return
    reply = Completion(task.encoder.tokenizer.encode(_REPLY, add_special_tokens=False))
    samples = [
        Sample(task.encoder.encode(row, index), reply)
        for index, row in enumerate(islice(all_rows(rows), _REWARDED_ROWS))
    ]
    for sample in samples if agent else ():
        sample.transcript = Transcript([{"role": "assistant", "content": _REPLY}])
    metrics = Metrics(Ranks())
    task.rewards.judge_groups(samples, range(len(samples)), Ranks(), metrics)
    values = task.rewards(samples, metrics, trainer_state=TrainerState(), log_metric=metrics.mean)
    for name, column in zip(task.rewards.names, values.T.tolist(), strict=True):
        shown = ("no value" if math.isnan(each) else as_number(each) for each in column)
        yield f"The reward {name} gave {' and '.join(shown)} for a placeholder reply to the first rows."


def _plan(run: RunArguments, models: Models, keywords: Mapping[str, Any]) -> tuple[nn.Module, Needs, MemoryPlan | None]:
    """Give the empty models the dtypes and the adapter that training would, and plan their memory."""
    args, adapter, quantization = keywords["args"], keywords["peft_config"], keywords["quantization_config"]
    asked, half = load_options(args).get("dtype"), args.precision or torch.float32
    asked = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if hasattr(models.policy, "peft_config"):  # The model is a stored adapter, which goes on training.
        from peft import PeftConfig

        del models.policy.peft_config
        adapter = PeftConfig.from_pretrained(keywords["model"], revision=load_options(args).get("revision"))
        adapter.inference_mode = False
    if adapter is not None:
        from peft import get_peft_model

        adapter = classifier_adapter(adapter) if args.trains_classifier else adapter
        with torch.device("meta"):
            policy = get_peft_model(
                models.policy.to(asked or (half if freezes_base(adapter) else torch.float32)), adapter
            )
    else:
        policy = models.policy.to(torch.float32 if args.fp32_master_weights else asked or torch.float32)
    teacher = keywords.get("teacher_model") or getattr(args, "teacher_model_name_or_path", None)
    teachers = [empty_policy(name, args).to(half).requires_grad_(False) for name in teachers_by_id(teacher).values()]
    has_reference = isinstance(args, PreferenceConfig) or getattr(args, "uses_reference", False)
    if run.device_memory_gb:
        free = total = int(run.device_memory_gb * 2**30)
    else:
        free, total = (free_bytes(args.device), total_bytes(args.device)) if args.device.type == "cuda" else (0, 0)
    needs = Needs.of(policy, args, total, teachers=teachers, reference=has_reference, samples=models.samples)
    given = quantization.to_dict() if quantization else dict(getattr(policy.config, "quantization_config", None) or {})
    if bits := 4 if given.get("load_in_4bit") else 8 if given.get("load_in_8bit") else given.get("bits"):
        needs = replace(needs, policy=quantized(needs.policy, needs.itemsize, bits))
    if not total:
        return policy, needs, None
    (plan := MemoryPlan(args, needs, free, total)).require_fit()
    return policy, needs, plan


def _rows_per_rollout(args: Any) -> int:
    return args.prompts_per_step if isinstance(args, KTOConfig) else args.prompts_per_rollout


def _describe_size(
    run: RunArguments, args: Any, dataset: Any, survey: Survey, policy: nn.Module, needs: Needs
) -> Iterator[str]:
    """Describe the number of steps and tokens, and the time that they would take."""
    length, per_step = fmean(survey.lengths), args.global_batch_size * args.gradient_accumulation_steps
    rows = 0 if dataset is None or is_stream(dataset) else len(dataset)
    if args.trains_classifier:  # Long pairs are left out.
        rows -= rows * survey.emptied // len(survey.lengths)
    sides = survey.samples / len(survey.lengths)
    is_packed, samples = getattr(args, "packing", False), run.goal == "prompts"
    if samples:
        at_once, iterations = _rows_per_rollout(args) * args.num_generations, getattr(args, "num_iterations", 1)
        entries, tokens = rows // _rows_per_rollout(args) * at_once * iterations, length + needs.completion
    elif is_packed:
        entries, tokens = rows * length / args.max_length, args.max_length
    else:
        entries, tokens = (round(rows * sides), length) if run.goal == "labels" else (rows, length * sides)
    batches = RowSource(range(math.ceil(entries)), args, Ranks()).batches_per_epoch or 0
    entries, steps = min(entries, batches * args.global_batch_size), args.max_steps
    if steps <= 0:  # Trainer does this in a method that needs a built trainer.
        steps = math.ceil(args.num_train_epochs * math.ceil(batches / args.gradient_accumulation_steps))
    trained = tokens * (steps * per_step if args.max_steps > 0 else entries * args.num_train_epochs)
    about = "about " * (is_packed and args.max_steps <= 0)
    yield f"Steps: {about}{steps:,}, on {args.world_size} process{'es' * (args.world_size > 1)}."
    yield f"Tokens: {'at most' if samples else 'about'} {trained:,.0f} to train on, counting a shared prompt each time."

    has_second_pass = bool(needs.reference) or needs.is_own_teacher
    products = (6 if needs.policy.trained_parameters < needs.policy.parameters / 2 else 8) + 2 * has_second_pass
    teacher = max((each.parameters for each in needs.teachers), default=0)  # A row has only one teacher.
    flops = products * needs.policy.parameters + 2 * teacher
    seconds = trained * flops / _TRAINING_FLOPS / args.world_size
    if samples:
        cost = StepCost.of(base_model(policy), Target(torch.device("cuda"), torch.bfloat16), bool(needs.int8_itemsize))
        requests = math.ceil(at_once / args.world_size)
        step = cost.seconds(requests, 1, [needs.completion // 2] * requests, [int(length)] * requests)
        seconds += steps * per_step / (at_once * iterations) * needs.completion * step
    time = f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{math.ceil(seconds / 60)} min"
    worst = " It assumes that every completion reaches `max_completion_length`." * samples
    yield f"Time: roughly {time} on H100s. This is an estimate, without start-up, rewards or evaluation.{worst}"
