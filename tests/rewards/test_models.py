import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.support.models import tiny_config, tiny_model, tiny_tokenizer
from tests.support.training import samples_of, spread_reward, train
from umbel.rewards.models import RewardModel


def classifier(**options):
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(tiny_config(**{"num_labels": 1} | options)).eval()


def own_score(model, text):
    return model(**tiny_tokenizer()(text, return_tensors="pt")).logits.item()


@pytest.mark.parametrize("pad_id", [0, None])
def test_a_batch_scores_as_each_text_does_alone(pad_id):
    model = classifier(pad_token_id=pad_id)
    reward = RewardModel(model, tiny_tokenizer(), batch_size=2)
    chat = [[{"role": "user", "content": "hi"}], [{"role": "assistant", "content": "yo"}]]

    expected = [own_score(model, text) for text in ("xy", "longer one", "zzz", "<s>u:hi a:yo ")]
    assert reward(["x", "longer ", "zz", chat[0]], ["y", "one", "z", chat[1]]) == pytest.approx(expected, abs=1e-5)


def test_a_tools_list_is_scored_as_the_text_that_the_policy_read():
    reward, prompt = RewardModel(classifier(), tiny_tokenizer()), [{"role": "user", "content": "hi"}]
    reply = {"role": "assistant", "content": "yo"}
    first, second = ([reply, {"role": "tool", "content": each}, reply] for each in ([{"a": 1}], "[{'a': 1}]"))
    assert reward([prompt], [first]) == reward([prompt], [second])


def test_a_model_by_name_beside_a_function(tmp_path):
    model, tokenizer = classifier(), tiny_tokenizer()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "critic")
    trainer = train(rewards=[spread_reward, str(tmp_path / "critic")], reward_weights=[1.0, 2.0])

    for sample in samples_of(trainer.rollouts[0]):
        score = own_score(model, tokenizer.decode(sample.prompt.ids + sample.completion.ids, skip_special_tokens=True))
        assert sample.reward == pytest.approx(spread_reward([sample.completion.ids])[0] + 2 * score, abs=1e-4)
    assert "rewards/critic/mean" in trainer.state.log_history[0]


def test_models_that_give_no_single_trained_score_are_refused(tmp_path):
    for model in (tiny_model(), classifier(num_labels=3)):
        with pytest.raises(ValueError, match="one label"):
            RewardModel(model, tiny_tokenizer())
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="would be random"):
        RewardModel(str(tmp_path), tiny_tokenizer())


@pytest.mark.parametrize("label", ["good", 2, "2"])
def test_a_chosen_label_gives_its_log_odds(label):
    model = classifier(num_labels=3, id2label={0: "bad", 1: "fair", 2: "good"})
    share = model(**tiny_tokenizer()("xy", return_tensors="pt")).logits.softmax(-1)[0, 2]
    reward = RewardModel(model, tiny_tokenizer(), label=label)
    assert reward(["x"], ["y"]) == pytest.approx([torch.logit(share).item()], abs=1e-5)


@pytest.mark.parametrize(("truncation", "kept"), [("left", "xefgh"), ("right", "xbcdh")])
def test_a_long_input_is_cut_at_the_chosen_end(truncation, kept):
    model, tokenizer = classifier(), tiny_tokenizer()
    tokenizer.model_max_length = 5
    reward = RewardModel(model, tokenizer, truncation=truncation)
    expected = model(torch.tensor([tokenizer.encode(kept, add_special_tokens=False)])).logits.item()
    assert reward(["xbcd"], ["efgh"]) == pytest.approx([expected], abs=1e-5)
    with pytest.warns(UserWarning, match="reward_model_truncation"):
        RewardModel(model, tokenizer)(["abcd"], ["efgh"])


def test_a_reply_that_the_prompt_began_is_scored_as_one_turn():
    model = classifier()
    prompt = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "y"}]
    score = RewardModel(model, tiny_tokenizer())([prompt], [[{"role": "assistant", "content": "yo"}]])
    assert score == pytest.approx([own_score(model, "<s>u:hi a:yo ")], abs=1e-5)
