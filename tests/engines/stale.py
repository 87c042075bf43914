"""Asynchronous training on two ranks and two servers, of which one is killed and restarted."""

import copy
import string
import time

import torch
from transformers import TrainerCallback

from tests.engines.lasting import by_version, tokens_generated
from tests.engines.test_servers import After
from tests.support.conformance import engine_model, naive_sampler_logprobs
from tests.support.models import EOS, flat
from tests.support.training import logged, make_trainer, samples_of
from umbel.generation import Sampling
from umbel.generation.vllm.client import ServerClient

BOUND, STEPS, KILLED_AFTER = 2, 8, 3
ROWS = [{"prompt": "say " + letter} for letter in string.ascii_lowercase[: 2 * STEPS]]


class Versions(TrainerCallback):
    """Keeps each version of the policy. It also lets the servers draw a few tokens, as a real step's length would."""

    def __init__(self, urls):
        self.models, self._clients = [engine_model()], [ServerClient(url, 10) for url in urls]

    def on_step_end(self, args, state, control, model, **_):
        self.models.append(copy.deepcopy(model))
        if not state.is_world_process_zero:
            return
        goal, deadline = self._drawn() + 8, time.monotonic() + 1
        while self._drawn() < goal and time.monotonic() < deadline:
            time.sleep(0.01)

    def _drawn(self):
        return sum(tokens_generated(client) for client in self._clients)


def outlive_a_server(folder, urls, kill, restart):
    """Every rank calls this together. `kill` and `restart` are for the last server, and the main rank calls them."""
    versions, is_main, killed = Versions(urls), torch.distributed.get_rank() == 0, []
    options = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": urls, "vllm_server_timeout": 15}
    options |= {"max_staleness": BOUND, "max_steps": STEPS, "per_device_train_batch_size": 4, "learning_rate": 0.1}
    options |= {"max_completion_length": 150, "generation_kwargs": {"eos_token_id": EOS}, "output_dir": folder}

    def make(*callbacks):
        return make_trainer(model=engine_model(), rows=ROWS, extra={"callbacks": [versions, *callbacks]}, **options)

    def end_server():
        killed.append(time.monotonic())
        if is_main:
            kill()

    result, first = {}, make(After(KILLED_AFTER, end_server))
    try:
        first.train()
    except RuntimeError as error:
        result = {"error": str(error), "seconds": time.monotonic() - killed[0]}
    first.close()
    first.ranks.run(lambda: is_main and restart())
    result["checkpoints"] = [path.name for path in folder.glob("checkpoint-*")]

    second = make()
    second.train(resume_from_checkpoint=True)
    second.close()
    return result | {
        "weights": flat(second.model.parameters()),
        "logged staleness": logged(second, "sample/staleness_max"),
        "steps": [
            [described(sample, versions.models) for sample in samples_of(groups)]
            for groups in first.rollouts + second.rollouts
            if is_main
        ],
    }


@torch.no_grad()
def described(sample, models):
    """`gap` is from the scores under each token's own version, and `gap to oldest` from those under the first's."""
    ids, versions = sample.completion.ids, sample.sequences[0].versions.tolist()
    scores = {each: naive_sampler_logprobs(models[each], sample.prompt.ids, ids, Sampling(1)) for each in set(versions)}

    def gap(expected):
        return max(abs(ours - theirs) for ours, theirs in zip(sample.completion.logprobs, expected, strict=True))

    return {
        "row": sample.prompt.index,
        "versions": versions,
        "gap": gap(by_version(scores, versions)),
        "gap to oldest": gap(scores[versions[0]]),
    }
