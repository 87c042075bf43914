"""The sweep of all architectures runs outside CI. These show that it can tell right from wrong."""

from benchmarks.architectures.check import Outcome, try_architecture


def test_it_sorts_models_by_their_paths():
    outcomes = [try_architecture(name).outcome for name in ("llama4_text", "bloom", "xlnet", "blip-2")]
    assert outcomes == [Outcome.FAST, Outcome.PLAIN, Outcome.FAILING, Outcome.UNBUILT]


def test_it_finds_a_wrong_mask_that_the_probes_cannot_see(monkeypatch):
    monkeypatch.setattr("umbel.modeling.attention.declared_chunk", lambda _layer: None)
    verdict = try_architecture("llama4_text")
    assert verdict.outcome is Outcome.WRONG
    assert "its update is off" in verdict.why and "log-probabilities" in verdict.why
