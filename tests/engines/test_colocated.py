import random
import re

import pytest
import torch
from peft import LoraConfig

from tests.engines.talks import assert_trained_as_oracle, talk
from tests.support.conformance import LONG_PROMPT, Conformance, Rig, engine_model, naive_sampler_logprobs
from tests.support.distillation import assert_distils_as_oracle, distil
from tests.support.feedback import assert_matches_kto_oracle, train_kto
from tests.support.models import naive_scores, tiny_tokenizer
from tests.support.training import ROWS, assert_matches_oracle, logged, make_trainer, samples_of, spread_reward, train
from umbel import EngineError, Prompt
from umbel.generation import ColocatedVllm, Request, Sampling
from umbel.utils.distributed import Ranks

RATIO = "sampling/importance_sampling_ratio"


class TestConformance(Conformance):
    draws = 300

    @pytest.fixture(scope="class", params=["untied", "tied-and-sleeping"])
    def rig(self, request):
        model, state = engine_model(tied=request.param != "untied"), torch.get_rng_state()
        backend = ColocatedVllm(
            model, tiny_tokenizer(for_grammars=True), torch.float32, Ranks(), sleeps=request.param != "untied"
        )
        assert torch.equal(torch.get_rng_state(), state)
        yield Rig(backend, model)
        backend.close()

    def test_more_prompt_tokens_than_one_prefill_takes(self, rig):
        rig.backend.sync()
        prompts = [Prompt((3 + number % 25, 3 + number // 25) * 225, seed=number) for number in range(40)]
        assert [len(each.ids) for each in rig.backend.generate(prompts, Sampling(2))] == [2] * 40

    def test_weights_are_sent_only_when_they_have_changed(self, rig):
        rig.backend.sync()
        assert not rig.backend.sync()
        rig.model.model.norm.weight.data[0] += 1
        assert rig.backend.sync()
        rig.model.model.norm.weight.data[0] -= 1

    def test_a_second_turn_reads_the_first_from_the_cache(self, rig, monkeypatch):
        engine, cached, prompt = rig.backend._engine.llm_engine, [], LONG_PROMPT[::-1][:250]

        def step(step=engine.step):
            answers = step()
            cached.extend(answer.num_cached_tokens for answer in answers)
            return answers

        monkeypatch.setattr(engine, "step", step)
        with rig.stream(Sampling(max_tokens=10)) as stream:
            first = stream.submit(Request(prompt, 0)).result()
            stream.submit(Request((*prompt, *first.ids, 9), 1)).result()
        assert cached == [0, 256]  # whole blocks, with some of what was drawn

    def test_a_stream_does_not_rewind_the_generator_that_a_tool_draws_from(self, rig, monkeypatch):
        engine, drawn = rig.backend._engine.llm_engine, []
        monkeypatch.setattr(engine, "step", lambda step=engine.step: drawn.append(random.random()) or step())
        with rig.stream(Sampling(max_tokens=4)) as stream:
            stream.submit(Request((7, 8), 0)).result()
        assert len(set(drawn)) == len(drawn) > 1

    def test_a_bad_request_fails_alone_and_generate_may_run_beside_a_stream(self, rig):
        with rig.stream(sampling := Sampling(max_tokens=4)) as stream:
            with pytest.raises(EngineError, match=r"514 tokens.*cache holds 512"):
                stream.submit(Request((7,) * 510, 0))
            bad, good = stream.submit(Request((10**6,), 0)), stream.submit(Request((7, 8), 1))
            stream.step()
            assert "out of vocabulary" in str(bad.exception(0))
            assert rig.backend.generate([Prompt((9,), seed=0)], Sampling(8))[0].length == 8
            assert good.result().ids == rig.backend.generate([Prompt((7, 8), seed=1)], sampling)[0].ids
            stream.submit(Request((7, 8), 2, 400))
            stream.step()
        assert not rig.backend._engine.llm_engine.has_unfinished_requests()


def test_training_evaluating_resuming_and_closing(tmp_path):
    options = {
        "use_vllm": True,
        "top_k": 6,
        "top_p": 0.7,
        "min_p": 0.3,
        "temperature": 0.8,
        "beta": 0.1,
        "num_iterations": 2,
    }
    saving = {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    trainer = train(model=engine_model(tied=True), learning_rate=0.01, **options, **saving)

    assert_matches_oracle(trainer)
    assert logged(trainer, f"{RATIO}/min") + logged(trainer, f"{RATIO}/max") == pytest.approx([1] * 8, abs=2e-3)
    assert len(logged(trainer, "sampling/sync_gap")) == 2
    assert trainer.evaluate(ROWS[:3])["eval_sampling/sampling_logp_difference/max"] < 2e-3

    trainer.model.load_state_dict(trainer.start.state_dict())  # outside any rollout, as a callback might
    (sample,) = trainer.generate([Prompt((7, 8, 9))])
    expected = naive_sampler_logprobs(trainer.start, sample.prompt.ids, sample.completion.ids, trainer.sampler.sampling)
    assert sample.completion.logprobs == pytest.approx(expected, abs=2e-3)
    with pytest.raises(EngineError, match="cache holds 512"):
        trainer.generate([Prompt((7,) * 510)])

    trainer.train(tmp_path / "checkpoint-2")  # vLLM holds different weights
    assert [s.completion.ids for s in samples_of(trainer.rollouts[-1])] == [
        s.completion.ids for s in samples_of(trainer.rollouts[1])
    ]
    trainer.close()
    assert not torch.distributed.is_initialized()
    with pytest.raises(EngineError, match="shut down"):
        trainer.evaluate(ROWS[:1])


def test_lora_in_bf16_and_the_engine_ends_with_its_trainer():
    extra = {"peft_config": LoraConfig(target_modules="all-linear", r=4, init_lora_weights=False)}
    trainer = train(model=engine_model(), extra=extra, use_vllm=True, bf16=True, max_steps=2, learning_rate=0.003)
    assert max(logged(trainer, "sampling/sampling_logp_difference/mean")) < 0.15
    sample, backend = trainer.rollouts[0][0].samples[0], trainer.sampler.backend
    assert sample.completion.logprobs == pytest.approx(
        naive_scores(trainer.start, sample.prompt.ids, sample.completion.ids)[0].tolist(), abs=0.4
    )

    trainer.end()
    assert backend._engine is None


def test_episodes():
    assert_trained_as_oracle(talk())


def test_minillm_and_online_kto():
    distiller = distil(model=engine_model(), use_vllm=True, gamma=0.5, max_steps=2, learning_rate=0.01)
    distiller.close()
    assert_distils_as_oracle(distiller)

    online = {
        "rows": ROWS,
        "extra": {"reward_funcs": spread_reward},
        "reward_threshold": 1.0,
        "max_completion_length": 6,
    }
    trainer = train_kto(engine_model(), use_vllm=True, max_steps=2, **online)
    trainer.close()
    assert_matches_kto_oracle(trainer)
    assert max(logged(trainer, "sampling/sync_gap")) < 2e-3


def test_the_engine_is_sized_from_the_rollout_and_takes_further_arguments():
    options = {"vllm_engine_kwargs": {"max_logprobs": 7}, "per_device_train_batch_size": 12}
    trainer = make_trainer(model=engine_model(), use_vllm=True, **options)
    config = trainer.sampler.backend._engine.llm_engine.vllm_config
    trainer.close()
    assert (config.scheduler_config.max_num_seqs, config.model_config.max_logprobs) == (12, 7)


def test_structured_outputs():
    pattern = "[xyz]{2,3}:"
    trainer = make_trainer(
        model=engine_model(), use_vllm=True, vllm_structured_outputs_regex=pattern, generation_kwargs=None
    )
    trainer.train()
    trainer.close()
    for sample in samples_of(trainer.rollouts[0]):
        assert re.fullmatch(pattern + "</s>", trainer.processing_class.decode(sample.completion.ids))
    assert_matches_oracle(trainer)


def test_engines_of_one_model_share_a_compile_cache_and_leave_torch_its_threads(monkeypatch, tmp_path):
    import vllm

    def one_thread_engine(*arguments, build=vllm.LLM, **options):
        engine = build(*arguments, **options)
        torch._C.set_num_threads(1)  # as vLLM's GPU worker does once it has warmed up
        return engine

    def cache_key(**model_options):
        monkeypatch.setattr(torch, "set_num_threads", torch._C.set_num_threads)  # vLLM's CPU worker disables it
        torch.set_num_threads(2)
        backend = ColocatedVllm(engine_model(**model_options), tiny_tokenizer(), torch.float32, Ranks())
        threads, key = torch.get_num_threads(), backend._engine.llm_engine.model_config.compute_hash()
        backend.close()
        torch._C.set_num_threads(1)
        assert threads == 2
        return key

    monkeypatch.setattr(vllm, "LLM", one_thread_engine)
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    assert cache_key(tied=False) == cache_key(tied=False, seed=3) != cache_key(tied=True)
