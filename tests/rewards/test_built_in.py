import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from umbel import rewards

WORKED = "Each costs $4 and she has $20, so 20/4 = $<<20/4=5>>5 buys 1,250.\n#### 1,250"
ANSWERS = [
    (r"So \boxed{72}.", "72", 1),
    (r"\boxed{71}", "72", 0),
    ("The answer is $72$.", "72", 1),
    ("It is 72", "72", 0),
    (r"\boxed{71} or \boxed{72}", "72", 0),
    (r"\boxed{72} then $5$", "72", 1),
    (r"\boxed{0.5}", r"\frac{1}{2}", 1),
    (r"\boxed{x+1}", "$1+x$", 1),
    (r"\boxed{2\pi}", r"2\pi", 1),
    (r"\boxed{2}", r"2\pi", 0),
    (r"\boxed{72}", 72, 1),
    (r"\boxed{1250}", WORKED, 1),
    (r"\boxed{5}", WORKED, 0),
    (WORKED, WORKED, 1),
    ("#### 72", "72", 0),
    ("", "72", 0),
    (r"\boxed{72}", "hello", None),
    *(
        (rf"\boxed{{{answer}}}", solution, reward)
        for solution, right, wrong in [
            *(
                (each, each, "6")
                for each in ["6+9i", "6m+1", "6t^2", "(6,-8)", "[6, 7)", "6 - x", r"\$60", "6/7", "y = 2x + 6"]
            ),
            ("a - b", "a-b", "b"),
            ("1,000", "1000", "1"),
            ("$18", "18", "1"),
            ("5 cm", "5", "6"),
            ("72 apples", "72", "7"),
            ("The answer is 5", "5", "6"),
            (r"6 \text{ square units}", "6", "7"),
            (1e-7, "10^{-7}", "1"),
            ({"ground_truth": r"5\sqrt{2}", "style": "rule"}, r"5\sqrt{2}", "5"),
            (["3", "4"], "4", "5"),
        ]
        for answer, reward in [(right, 1), (wrong, 0)]
    ),
    (r"\boxed{72}", None, None),
]


def both_forms(text):
    return [text, [{"role": "assistant", "content": text}]]


@pytest.mark.parametrize(("text", "solution", "reward"), ANSWERS)
def test_accuracy(text, solution, reward):
    assert rewards.accuracy_reward(both_forms(text), [solution] * 2) == [reward] * 2


def test_accuracy_logs_what_it_compared():
    logged = {}
    rewards.accuracy_reward([r"\boxed{7}", "none"], [WORKED, "3"], log_extra=logged.__setitem__)
    assert logged == {"gold_parsed": ["1250", "3"], "answer_parsed": ["7", "[unparseable]"]}


def test_accuracy_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(rewards.accuracy_reward, [r"\boxed{7}"], ["7"]).result() == [1]


def test_a_missing_math_verify_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    monkeypatch.setattr("os.getpid", lambda: 0)  # so that no checker is running yet
    with pytest.raises(ImportError, match=r"\[math\]"):
        rewards.accuracy_reward(["7"], ["7"])


def test_only_what_follows_the_reasoning_counts():
    texts = [r"a</think>\boxed{7}", r"\boxed{7}", r"\boxed{7}</think>no", r"</think>\boxed{7}</think>no"]
    assert rewards.reasoning_accuracy_reward(texts, ["7"] * 4) == [1, 0, 0, 0]
    assert rewards.reasoning_accuracy_reward([r"A\boxed{7}B", r"B\boxed{7}"], ["7"] * 2, ["A", "B"]) == [1, 1]


def test_think_format():
    good = ["<think>a\nb</think>\nc", "<think></think>", "<think>a</think>b</think>"]
    bad = [" <think>a</think>", "<think>a", "a</think>", "<think>a</think><think>"]
    assert rewards.think_format_reward([form for text in good + bad for form in both_forms(text)]) == [1] * 6 + [0] * 8


def of_lengths(*lengths):
    return [[1] * length for length in lengths]


def test_soft_overlong_punishment():
    assert rewards.get_soft_overlong_punishment(10, 4)(of_lengths(0, 6, 7, 9, 10, 11)) == [0, 0, -0.25, -0.75, -1, -1]
    assert rewards.get_soft_overlong_punishment(10, 0)(of_lengths(10, 11)) == [0, -1]


def test_repetition_penalty():
    ids = [[], [1, 1, 1], [1, 1, 1, 1], [1, 2, 3, 1, 2, 3, 1]]
    assert rewards.get_repetition_penalty_reward()(ids) == [0, 0, -0.5, -0.4]
    assert rewards.get_repetition_penalty_reward(2, -0.5)(ids) == pytest.approx([0, -0.25, -1 / 3, -0.25])


def test_cosine_scaling():
    reward, ids = rewards.get_cosine_scaled_reward(10), of_lengths(0, 3, 5, 10, 15)
    expected = [1, 0.896946, 0.75, 0.5, 0.5]
    assert reward([r"\boxed{7}"] * 5, ["7"] * 5, ids) == pytest.approx(expected)
    assert reward([r"\boxed{8}"] * 5, ["7"] * 5, ids) == pytest.approx([-value for value in expected])
    assert reward([r"\boxed{7}"], ["hello"], [[1]]) == [None]


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (rewards.get_cosine_scaled_reward, {"max_len": 0}),
        (rewards.get_repetition_penalty_reward, {"max_penalty": 1}),
        (rewards.get_repetition_penalty_reward, {"ngram_size": 0}),
        (rewards.get_soft_overlong_punishment, {"soft_punish_cache": -1, "max_completion_len": 8}),
    ],
)
def test_senseless_settings_are_refused(factory, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        factory(**options)
