import re
import signal
import threading
import time
from dataclasses import replace

import pytest
from peft import LoraConfig
from transformers import TrainerCallback

from tests.engines import gloo
from tests.engines.lasting import tokens_generated
from tests.engines.servers import STOCK_SERVE
from tests.engines.talks import assert_trained_as_oracle, talk
from tests.support.conformance import LONG_PROMPT, Conformance, Rig, engine_model, results
from tests.support.launch import free_port
from tests.support.models import tiny_model
from tests.support.training import assert_matches_oracle, logged, make_trainer, samples_of, train
from umbel import EngineError, Prompt
from umbel.generation import Request, Sampling, VllmServers
from umbel.generation.vllm import server as server_module
from umbel.generation.vllm.server import TransferOptions
from umbel.utils.distributed import Ranks


class TestConformance(Conformance):
    draws = 128

    @pytest.fixture(scope="class", params=[("tied", "folder"), ("untied", "folder"), ("untied", "nccl")], ids="-".join)
    def rig(self, request, servers, tmp_path_factory):
        name, kind = request.param
        model, folder = engine_model(tied=name == "tied"), tmp_path_factory.mktemp("weights")
        with pytest.MonkeyPatch.context() as patch:
            if kind == "nccl":
                gloo.install(patch.setattr)
            backend = VllmServers(model, [servers[name].url], 60, TransferOptions(kind, folder, free_port()), Ranks())
            yield Rig(backend, model)
            backend.close()
        assert not list(folder.iterdir())

    def test_weights_are_sent_only_when_they_have_changed(self, rig):
        rig.backend.sync()
        assert not rig.backend.sync()


class After(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.action()


def never_stopping(**options):
    trainer = make_trainer(model=engine_model(), max_completion_length=480, **options)
    generate = trainer.sampler.backend.generate
    trainer.sampler.backend.generate = lambda prompts, sampling: generate(prompts, replace(sampling, stop_ids=()))
    return trainer


def fails(server, problem):
    return pytest.raises(EngineError, match=f"(?s){re.escape(server.url)} .*{problem}")


def rig_on(servers, folder, timeout=60):
    model, urls = engine_model(), [server.url for server in servers]
    return Rig(VllmServers(model, urls, timeout, TransferOptions("folder", folder, free_port()), Ranks()), model)


def counted(server, name):
    return sum(map(float, re.findall(rf"^vllm:{name}\S* (\S+)$", server.client.send("/metrics"), re.MULTILINE)))


def test_training_by_the_weight_transfer_routes(servers, monkeypatch):
    gloo.install(monkeypatch.setattr)
    options = {"vllm_weight_transfer": "nccl", "vllm_group_port": free_port(), "top_p": 0.8, "max_steps": 3}
    trainer = train(model=engine_model(), learning_rate=0.01, **servers["untied"].options(), **options)
    trainer.close()
    assert_matches_oracle(trainer)
    assert max(logged(trainer, "sampling/sampling_logp_difference/max")) < 2e-3


def test_a_server_that_takes_adapters_gets_only_the_adapter(launch, tmp_path):
    server = launch(flags=["--enable-lora", "--max-lora-rank", "8"]).wait()
    lora = {"target_modules": "all-linear", "r": 4, "rank_pattern": {"o_proj": 2}, "use_rslora": True}
    # This adapter's gradient is large. At a higher rate, fp32's rounding grows past 1e-4 in the oracle itself.
    options = server.options() | {"output_dir": tmp_path, "max_steps": 3, "learning_rate": 0.0005}

    def make(seed):
        extra = {"peft_config": LoraConfig(**lora, init_lora_weights=False)}
        return make_trainer(model=engine_model(seed=seed), extra=extra, **options)

    trainer = make(seed=7)  # the server's own base
    trainer.train()
    assert {path.name for path in (tmp_path / "_vllm_weights").glob("*/*")} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    trainer.close()
    assert_matches_oracle(trainer)
    assert max(logged(trainer, "sampling/sampling_logp_difference/max")) < 2e-3
    with pytest.raises(EngineError, match="does not hold the trained weights"):
        make(seed=0).train()
    server.kill()


def test_structured_outputs(servers):
    options = {"vllm_structured_outputs_regex": "[xyz]{2,3}:", "generation_kwargs": None}
    trainer = train(model=engine_model(), **servers["untied"].options(), **options)
    texts = [trainer.processing_class.decode(sample.completion.ids) for sample in samples_of(trainer.rollouts[0])]
    assert all(re.fullmatch("[xyz]{2,3}:</s>", text) for text in texts)


@pytest.fixture(scope="module")
def pair(servers, launch):
    """The last test that uses them kills the second."""
    return servers["untied"], launch().wait()


def test_a_stream_keeps_each_group_and_its_turns_on_one_server(pair, tmp_path):
    wanted = [Request((*LONG_PROMPT[:249], 7 + number // 3), number) for number in range(6)]

    def growth(name, before=(0, 0)):
        return [counted(server, name) - start for server, start in zip(pair, before, strict=True)]

    with rig_on(pair, tmp_path).stream(Sampling(max_tokens=10)) as stream:
        drawn = growth("generation_tokens_total")
        turns = zip(wanted, results(stream, wanted), strict=True)
        hits = growth("prefix_cache_hits_total")
        results(stream, [Request((*first.ids, *reply.ids, 9), first.seed) for first, reply in turns][::-1])
    assert growth("generation_tokens_total", drawn) == [60, 60]
    assert growth("prefix_cache_hits_total", hits) == [3 * 256] * 2  # whole blocks, with some of what was drawn


def test_episodes_on_two_servers(pair):
    assert_trained_as_oracle(talk(**pair[0].options(pair[1])))


def test_two_servers_share_the_prompts_and_one_is_restarted_and_then_killed(pair):
    first, second = pair

    def restart():
        second.kill()
        second.start()  # the trainer waits for it

    before = tokens_generated(first.client)
    options = first.options(second) | {"learning_rate": 0.01, "per_device_train_batch_size": 16}
    trainer = train(model=engine_model(), extra={"callbacks": [After(2, restart)]}, max_steps=3, **options)
    assert_matches_oracle(trainer)
    assert max(logged(trainer, "sampling/sampling_logp_difference/max")) < 2e-3
    sampled = sum(len(s.completion.ids) for groups in trainer.rollouts for s in samples_of(groups[::2]))
    assert tokens_generated(first.client) - before == sampled + 3 * 32  # with the check after each sync

    trainer = never_stopping(**options)
    generate = trainer.generate
    trainer.generate = lambda prompts: threading.Timer(0.3, second.kill).start() or generate(prompts)
    with fails(second, "went away.*resume from a checkpoint"):
        trainer.train()

    with fails(second, "went away"), trainer.sampler.backend.stream(Sampling(max_tokens=480)) as stream:
        futures = [stream.submit(Request((token,), 0)) for token in (20, 21)]
        while stream.step():
            pass
    assert all("went away" in str(future.exception(0)) for future in futures)


def test_a_stream_aborts_what_is_cancelled_and_notices_a_hang_and_other_weights(servers, tmp_path):
    server = servers["untied"]
    rig = rig_on([server], tmp_path, timeout=2)
    with fails(server, "another trainer"), rig.stream(Sampling(max_tokens=480)) as stream:
        with fails(server, "takes 512 tokens.* may have 520"):
            stream.submit(Request((7,) * 40, 0))
        before = tokens_generated(server.client)
        future = stream.submit(Request((7,), 0))
        while tokens_generated(server.client) == before:
            stream.step()
        assert future.cancel()
        while not server.client.call("/reset_prefix_cache", {})["success"]:  # until nothing runs
            time.sleep(0.1)
        assert tokens_generated(server.client) < before + 480
        server.client.call("/update_weight_version", {"new_version": "theirs"})

    try:
        with fails(server, "no progress"), rig.stream(Sampling(max_tokens=2)) as stream:
            server.signal(signal.SIGSTOP)
            stream.submit(Request((7,), 0)).result()
    finally:
        server.signal(signal.SIGCONT)


@pytest.mark.parametrize(("moment", "problem"), [("between steps", "did not answer"), ("sampling", "no progress")])
def test_a_server_that_hangs(servers, moment, problem):
    server = servers["untied"]
    trainer = make_trainer(model=engine_model(), max_steps=2, vllm_server_timeout=3, **server.options())
    if moment == "sampling":
        generate = trainer.generate
        trainer.generate = lambda prompts: server.signal(signal.SIGSTOP) or generate(prompts)
    else:
        trainer.add_callback(After(1, lambda: server.signal(signal.SIGSTOP)))
    try:
        with fails(server, f"{problem}.*`vllm_server_timeout`"):
            trainer.train()
    finally:
        server.signal(signal.SIGCONT)
        time.sleep(1)  # it works off the requests that were left waiting


def test_a_long_rollout_may_outlast_the_timeout_while_tokens_come(servers):
    trainer = never_stopping(per_device_train_batch_size=48, vllm_server_timeout=3, **servers["untied"].options())
    trainer.train()
    assert logged(trainer, "completions/min_length") == [480]


def test_a_server_that_would_cut_completions_short(servers):
    trainer = make_trainer(model=engine_model(), max_completion_length=20, **servers["untied"].options())
    with fails(servers["untied"], "takes 512 tokens.* may have 520.*--max-model-len"):
        trainer.sampler.backend.generate([Prompt((7,) * 500, seed=0)], trainer.sampler.sampling)


def test_a_server_of_another_model(servers):
    with fails(servers["untied"], "serves another model.*hidden_size is 64, and the trained one's is 32"):
        make_trainer(model=tiny_model(), **servers["untied"].options())


def test_a_stale_tied_head_stops_the_run(servers, monkeypatch):
    """Without our worker extension, this is what stock vLLM does on a CPU."""
    monkeypatch.setattr(server_module, "WORKER_EXTENSION", "none")
    with fails(servers["tied"], "does not hold the trained weights.*umbel serve"):
        train(model=engine_model(tied=True, seed=3), **servers["tied"].options())


def test_weights_that_another_trainer_replaces_are_noticed(servers):
    server = servers["untied"]
    trainer = make_trainer(model=engine_model(), **server.options())
    generate = trainer.generate

    def meddle(prompts):
        server.client.call("/update_weight_version", {"new_version": "theirs"})
        return generate(prompts)

    trainer.generate = meddle
    with fails(server, "another trainer"):
        trainer.train()


@pytest.mark.exhaustive
def test_servers_without_the_needed_flags(servers, launch):
    plain = launch(command=STOCK_SERVE)
    in_dev_mode = launch(command=STOCK_SERVE, environment={"VLLM_SERVER_DEV_MODE": "1"})
    for server, problem, options in [
        (plain, "VLLM_SERVER_DEV_MODE=1", {}),
        (in_dev_mode, "without `--logprobs-mode processed_logprobs --generation-config vllm`", {}),
        (servers["tied"], "without `--weight-transfer-config", {"vllm_weight_transfer": "nccl"}),
    ]:
        with fails(server.wait(), problem):
            make_trainer(model=engine_model(), **server.options(), **options)
    plain.kill()
    in_dev_mode.kill()
