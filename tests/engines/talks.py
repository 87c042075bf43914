"""Episodes with different numbers of turns, for the model that vLLM already has in these tests."""

from tests.engines.weights import weights
from tests.support.agents import Talking
from tests.support.conformance import engine_model
from tests.support.models import relative_error, tiny_tokenizer
from tests.support.oracle import Oracle
from tests.support.training import episodes, logged, make_trainer, samples_of

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def talk(**options):
    """Two steps on vLLM. Every rank calls this together, and the main one gets the result."""
    tokenizer, start = tiny_tokenizer(), engine_model()
    tokenizer.chat_template = TEMPLATE
    extra = {"processing_class": tokenizer, "environment_factory": Talking}
    options = {"use_vllm": True, "max_steps": 2, "learning_rate": 0.01, "max_completion_length": 200} | options
    trainer = make_trainer(model=engine_model(), rewards=None, rows=None, extra=extra, **options)
    trainer.train()
    trainer.close()
    trained, first = weights(trainer.model), weights(start)
    if not trainer.accelerator.is_main_process:
        return None
    oracle = Oracle(start, trainer.args, episodes(trainer.rollouts)).train()
    return {
        "error": relative_error(trained - first, weights(oracle.model) - first),
        "gap": max(logged(trainer, "sampling/sampling_logp_difference/max")),
        "turns": [len(sample.transcript.turns) for sample in samples_of(trainer.rollouts[0])],
    }


def assert_trained_as_oracle(result):
    assert result["error"] < 1e-4
    assert result["gap"] < 2e-3
    half = len(turns := result["turns"]) // 2
    assert min(turns) < max(turns) and sum(turns[:half]) != sum(turns[half:])  # on two ranks, each has a half
