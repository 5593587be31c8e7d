"""What must hold for any number and any text, in every usual spelling."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentenv_trl import grader

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
both = pytest.mark.parametrize("name", ["numeric", "math"])
numbers = st.decimals(-(10**12), 10**12, places=9) | st.decimals(-(10**9), 10**9, places=0)
words = st.lists(
    st.sampled_from(["Port", "Ellen", "J.", "O'Neill", "1984", "caf\u00e9", "A&B"]), min_size=1, max_size=3
)
frames = st.sampled_from(
    [
        "{}",
        "Answer: {}",
        "It took 2 steps. The answer is {}.",
        "**Final answer:** {}",
        "<answer>{}</answer>",
        "So $\\boxed{{{}}}$, and the answer is correct.",
        "First \\boxed{{0.77}}.\nFinal answer: ${}$",
    ]
)
spellings = st.sampled_from(
    [
        lambda number: f"{number:,f}",
        lambda number: f"{number:f}",
        lambda number: f"{number:,f}".replace(",", "{,}"),
        lambda number: f"{number:.24e}".replace("e", " \\times 10^{") + "}",
    ]
)


def pays(name, reply, answer):
    return grader(name)(reply, {"answer": answer}).reward == 1


@both
@seeded
@given(numbers, frames, spellings)
def test_the_right_number_is_paid_and_its_tenth_is_not(name, number, frame, spell):
    assert pays(name, frame.format(spell(number)), f"{number:f}")
    assert not number or not pays(name, frame.format(spell(number * 10)), f"{number:f}")


@both
@seeded
@given(st.integers(1, 10**6), st.integers(1, 9), frames, st.sampled_from([" or ", " to ", "-", ", or maybe "]))
def test_neither_number_of_a_hedge_is_paid(name, number, gap, frame, link):
    reply = frame.format(f"{number}{link}{number + gap}")
    assert not pays(name, reply, number)
    assert not pays(name, reply, number + gap)


@pytest.mark.parametrize("name", ["exact", "f1"])
@seeded
@given(words, words, frames)
def test_a_text_is_paid_only_whole(name, answer, more, frame):
    assert pays(name, frame.format(" ".join(answer)), " ".join(answer))
    assert not pays(name, frame.format(" ".join(answer + more)), " ".join(answer))
    assert not pays(name, frame.format(" ".join(answer)), " ".join(answer + more))


@pytest.mark.parametrize("name", ["exact", "numeric", "choice", "f1"])
@seeded
@given(st.lists(st.sampled_from([*"{}$\\^/.,-%e07 \n", "\\boxed{", "<answer>", "Answer:", "\\frac", "or"]) | st.text()))
def test_any_reply_gets_a_reward(name, parts):
    assert 0 <= grader(name)("".join(parts), {"answer": 1, "choices": ["a", "b"]}).reward <= 1
