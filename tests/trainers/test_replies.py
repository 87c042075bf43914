"""What the chat template is given, where a reply ends, and what rewards and logs are shown of it."""

import json
import threading
from dataclasses import replace

import pytest
import torch

from tests.support.feedback import make_kto
from tests.support.models import EOS, VOCABULARY, naive_scores, tiny_model, tiny_tokenizer
from tests.support.training import ROWS, logged, make_trainer, samples_of, spread_reward, train
from umbel import Completion, GRPOTrainer, KTOTrainer, Prompt, Sample
from umbel.data.replies import end_of_turn_ids
from umbel.report import read_completions
from umbel.rewards import accuracy_reward, think_format_reward

CHAT = [{"role": "user", "content": "hi"}]
TURNS = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}ENDING{% endfor %}"
    "{% if add_generation_prompt %}a:OPENING{% endif %}"
)


def tokenizer_with(ending=" ", opening="", special=(), plain=()):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    tokenizer.add_tokens(list(plain))
    tokenizer.chat_template = TURNS.replace("ENDING", ending).replace("OPENING", opening)
    return tokenizer


def judged(tokenizer, prompt, parts, folder, reward=None):
    """What a reward and the log get of a reply, whose `parts` are the policy's and an environment's in turn."""

    class Scripted(GRPOTrainer):
        def generate(self, prompts):
            runs = [tokenizer.encode(part) for part in parts]
            mask = [number % 2 == 0 for number, run in enumerate(runs) for _ in run]
            return [Sample(each, Completion([token for run in runs for token in run]), mask) for each in prompts]

    def watch(completions, **columns):
        seen.append(completions[0])
        return reward(completions, **columns) if reward else [0] * len(completions)

    seen, rows, model = [], [{"prompt": prompt, "solution": "7"}] * 2, tiny_model(vocab_size=len(tokenizer))
    train(Scripted, model, watch, rows, {"processing_class": tokenizer}, log_completions=True, output_dir=folder)
    line = next(read_completions(folder))
    return seen[0], line["completion"], line["reward"]


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("make", [make_trainer, make_kto])
def test_a_rows_tools_and_keywords_reach_the_template(make, as_json):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for tool in tools %}{{ tool.name }} {% endfor %}{{ mood }} " + tokenizer.chat_template
    columns = {"tools": [{"name": "saw"}], "chat_template_kwargs": {"mood": "calm"}}
    columns = {name: json.dumps(value) if as_json else value for name, value in columns.items()}
    rows = [{"prompt": CHAT, "completion": "ox", "label": bool(number % 2), **columns} for number in range(4)]
    trainer = make(rows=rows, extra={"processing_class": tokenizer})
    trainer.train()
    sample = trainer.steps[0][0] if make is make_kto else trainer.rollouts[0][0].samples[0]
    assert tokenizer.decode(sample.prompt.ids) == "saw calm <s>u:hi a:"


def test_sampling_stops_at_the_token_that_only_the_template_names():
    tokenizer = tokenizer_with("<end>", special=["<end>"])
    options = {"generation_kwargs": None, "max_completion_length": 40, "per_device_train_batch_size": 16}
    model, extra = tiny_model(vocab_size=VOCABULARY + 1), {"processing_class": tokenizer}
    replies = [
        s.completion
        for s in samples_of(train(model=model, rows=[{"prompt": CHAT}] * 4, extra=extra, **options).rollouts[0])
    ]
    assert not any(VOCABULARY in each.ids[:-1] for each in replies)
    assert {each.finished for each in replies if each.ids[-1] == VOCABULARY} == {True}


def test_a_template_that_only_opens_turns_and_one_that_ends_them_in_text():
    tokenizer = tokenizer_with(special=["<user>"])
    assert end_of_turn_ids(tokenizer, {}) == ()
    tokenizer.chat_template = "{% for m in messages %}{{ '<user>' if m.role == 'user' }}{{ m.content }}{% endfor %}"
    assert end_of_turn_ids(tokenizer, {}) == (VOCABULARY,)


def test_a_response_template_sets_the_reasoning_apart(tmp_path):
    tokenizer = tokenizer_with("</s>", special=["<r>", "</r>"])
    fields = {"reasoning_content": {"open": "<r>", "close": "</r>", "content": "text"}}
    fields["content"] = {"close": "</s>", "content": "text"}
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "a:", "fields": fields}
    reply, _, reward = judged(tokenizer, CHAT, ["<r>hmm</r>ox</s>"], tmp_path, think_format_reward)
    assert (reply, reward) == ([{"role": "assistant", "reasoning_content": "hmm", "content": "ox"}], 1)


@pytest.mark.parametrize(
    ("prompt", "opening"), [(CHAT, "<think>"), ([*CHAT, {"role": "assistant", "content": "<think>"}], "")]
)
def test_a_reply_that_the_prompt_has_opened_is_one_turn(tmp_path, prompt, opening):
    tokenizer = tokenizer_with(opening=opening, plain=["<think>", "</think>"])
    reply, line, reward = judged(tokenizer, prompt, ["hmm</think>ox"], tmp_path, think_format_reward)
    assert (reply[0]["content"], line, reward) == ("<think>hmm</think>ox", "<think>hmm</think>ox", 1)


@pytest.mark.parametrize(
    ("question", "opening", "shown"),
    [
        ("say ox", "<think>well ", "<think>well "),
        ("hi", "<answer>", "<answer>"),
        ("hi", "<think></think>", ""),
        ("use <think>", "", ""),
    ],
)
def test_only_a_tag_that_the_template_leaves_open_is_part_of_the_reply(tmp_path, question, opening, shown):
    tokenizer = tokenizer_with(opening=opening, plain=["<think>", "</think>", "<answer>"])
    assert judged(tokenizer, [{"role": "user", "content": question}], ["ox"], tmp_path)[0][0]["content"] == shown + "ox"


def test_a_template_that_is_set_later_brings_its_stop():
    trainer = make_trainer(
        model=tiny_model(vocab_size=40),
        extra={"processing_class": tokenizer_with(special=["<end>"])},
        generation_kwargs=None,
    )
    trainer.processing_class.chat_template = TURNS.replace("ENDING", "<end>")
    assert VOCABULARY in trainer.sampler.sampling.stop_ids


def test_a_string_prompt_may_open_the_reasoning_too():
    assert think_format_reward(["a</think>b", "a"], prompts=["so <think>\n"] * 2) == [1, 0]


@pytest.mark.parametrize("prompt", [CHAT, "hi"])
def test_an_environments_text_is_not_the_assistants(tmp_path, prompt):
    tokenizer = tokenizer_with(plain=[r"\boxed{7}"])
    reply, line, reward = judged(tokenizer, prompt, ["i give up", r"\boxed{7}"], tmp_path, accuracy_reward)
    assert (reply if prompt == "hi" else reply[0]["content"], reward) == ("i give up", 0)
    assert line == r"i give up[environment: \boxed{7}]"


def test_no_edit_reaches_another_function_another_sample_or_the_data():
    class Editing(GRPOTrainer):
        def generate(self, prompts):
            prompts[0].row["tests"].append("of the hook")
            return super().generate(prompts)

    def edits(prompts, completions, completion_ids, tests, lock):
        for each in (*prompts, *completions, *completion_ids, tests[1]):
            each.clear()
        seen.append(tests[2])
        return [0] * len(tests)

    def reads(prompts, completions, completion_ids, tests, lock):
        seen.extend([tests[1], all(map(len, prompts + completions + completion_ids)), lock[0]])
        return spread_reward(completion_ids)

    seen, lock = [], threading.Lock()
    rows = [{"prompt": list(CHAT), "tests": [1, 2], "lock": lock} for _ in range(2)]
    train(Editing, rewards=[edits, reads], rows=rows)
    assert seen == [[1, 2], [1, 2], True, lock] and rows[0]["tests"] == [1, 2] and rows[0]["prompt"] == CHAT


def test_draws_are_independent_unless_a_seed_is_given():
    trainer = make_trainer(generation_kwargs={"eos_token_id": 99})
    assert len({sample.completion.ids for sample in trainer.generate([Prompt((7, 8))] * 8)}) == 8
    assert len({sample.completion.ids for sample in trainer.generate([Prompt((7, 8), seed=0)] * 8)}) == 1


def test_a_second_call_with_the_same_requests_draws_afresh_and_repeatably():
    class Twice(GRPOTrainer):
        def generate(self, prompts):
            calls.extend(super(Twice, self).generate(each) for each in (prompts, prompts, [Prompt((7,))] * 8))
            return calls[-2]

    calls = []
    for _ in range(2):
        train(Twice, generation_kwargs={"eos_token_id": 99})
    ids = [[sample.completion.ids for sample in call] for call in calls]
    assert not set(ids[0]) & set(ids[1]) and ids[:3] == ids[3:]


def test_generate_works_inside_rollout_func_and_on_offline_kto():
    def rollout(prompts, trainer):
        samples = trainer.generate([trainer.encode_prompt(each) for each in prompts])
        return {"prompt_ids": [s.prompt.ids for s in samples], "completion_ids": [s.completion.ids for s in samples]}

    assert logged(train(extra={"rollout_func": rollout}), "frac_reward_zero_std") == [0]
    trainer = make_kto()
    trainer.args.max_completion_length = 3
    assert 1 <= len(trainer.generate([Prompt((7, 8))])[0].completion.ids) <= 3


def test_a_replayed_sample_trains_as_stale():
    class Replaying(GRPOTrainer):
        def generate(self, prompts):
            kept.extend(() if kept else super().generate(prompts))
            return [replace(sample) for sample in kept] if self.state.global_step else kept

        def token_loss(self, batch):
            seen.append((batch.samples[0], batch.old_logprobs[0], batch.logprobs[0]))
            return super().token_loss(batch)

    kept, seen = [], []
    trainer = train(Replaying, max_steps=2, learning_rate=0.3)
    sample, old, current = seen[-1]
    expected = naive_scores(trainer.start, sample.prompt.ids, sample.completion.ids)[0]
    torch.testing.assert_close(old[: len(expected)], expected, atol=1e-4, rtol=0)
    assert sample.policy_version == 0 and (current - old).abs().max() > 0.05


@pytest.mark.parametrize("max_length", [1024, 12])
def test_masked_tokens_carry_no_loss_in_online_kto(max_length, monkeypatch):
    def run(tail):
        def generate(self, prompts):
            mask = [True, True] + [False] * len(tail)
            return [Sample(each, Completion([9 + each.index, 10, *tail]), mask) for each in prompts]

        monkeypatch.setattr(KTOTrainer, "generate", generate)
        extra = {"reward_funcs": lambda number: [each % 2 for each in number]}
        (
            trainer := make_kto(rows=ROWS, extra=extra, max_length=max_length, max_completion_length=8, max_steps=2)
        ).train()
        return trainer.model.lm_head.weight

    torch.testing.assert_close(run([11, 12, 13, 14, 15, EOS]), run([]), atol=1e-6, rtol=0)


@pytest.mark.parametrize("aggregation", ["sum_then_normalize", "normalize_then_sum"])
@pytest.mark.parametrize(("base", "gap"), [(1e9, 1.0), (0.0, 1e30)])
def test_large_and_nearly_equal_rewards_keep_their_advantages(base, gap, aggregation):
    trainer = train(rewards=lambda prompts: [base, base + gap] * 4, multi_objective_aggregation=aggregation)
    advantages = [sample.advantage.item() for sample in trainer.rollouts[0][0].samples]
    assert advantages == pytest.approx([-0.9, 0.9] * 2, abs=0.04)
