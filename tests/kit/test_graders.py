import pytest

from agentenv_trl import AgentEnv, SetupError, grader

WORKED = "She sold 48/2 = <<48/2=24>>24 in May.\nSo 48+24 = 72 in all.\n#### 72"
CASES = {
    "exact": [
        ("Paris", "paris.", 1),
        ("Paris", "I think so.\n**Answer:** Paris\nIt is big.", 1),
        ("Paris", "The answer is **Paris**.", 1),
        ("Paris", "<answer> Paris </answer> I hope", 1),
        ("Paris", r"\boxed{\text{Paris}}", 1),
        ("Paris", "Paris or Lyon", 0),
        ("Paris", "<answer>Paris</answer> <answer>Lyon</answer>", 0),
        ("Paris", "", 0),
        (["USA", "United States"], "united  states", 1),
        (".5", "5", 0),
        ("...", "***", 0),
        (0, "0", 1),
        ("B", "The answer is (B).", 1),
        ("B", "The answer is (B) or (C).", 0),
        (False, "false", 1),
    ],
    "numeric": [
        (WORKED, "48 + 24 makes 72.", 1),
        (WORKED, "24", 0),
        (WORKED, "#### 72", 1),
        (WORKED, "#### Step 1\nAdd them.\nThat makes 72.", 1),
        (WORKED, "#### Step 72\nAdd them.\nThat makes 5.", 0),
        (WORKED, "The answer is 72 clips in 2 months.", 1),
        (WORKED, "The answer is 48 + 24 = 72.", 1),
        (WORKED, "The answer is found by adding.\n48 + 24 = 72", 1),
        (WORKED, "\\boxed{72} in 2 months", 1),
        (WORKED, "\\boxed{71, 72}", 0),
        (WORKED, "72, 73 or 74", 0),
        ("#### 1,080", "It costs $1080.00.", 1),
        (1080, "\\boxed{\\$1{,}080}", 1),
        ("9 (apples)", "9 apples", 1),
        ("Mrs. Hilt", "Answer: Mrs. Hilt", 1),
        ("3:30", "30", 0),
        (51.0, "51", 1),
        ("033", "\\boxed{33}", 1),
        (-5, "It falls to \u22125.", 1),
        (-5, "-$5", 1),
        (-5, "10-5", 0),
        (5, "-5", 0),
        (1_000_000, "1,000,001", 0),
        (0.5, "\\boxed{\\frac{1}{2}}", 1),
        ("1/3", "0.33333", 1),
        ("1/3", "0.33", 0),
        (1e-7, "1e-7", 1),
        (2, "\\boxed{2\\sqrt{3}}", 0),
        (2, "\\boxed{\\sqrt{2}}", 0),
        (2, "\\boxed{2\\pi}", 0),
        (7, "To get the answer: first add 3 and 4.\nThat makes 7.", 1),
        (3, "To get the answer: first add 3 and 4.\nThat makes 7.", 0),
        (7, "The answer is 7. Check: 7 - 4 = 3.", 1),
        (3, "The answer is 7, since 7 - 4 = 3.", 0),
        (7, "The answer is 3 pens + 4 pens = **7** pens.", 1),
        (7, "\\boxed{7}, in \\boxed{} as you asked.", 1),
        (7, "The answer is\n$$\n7\n$$\nafter 2 steps.", 1),
        (24, "\\boxed{24 \\text{ cm}^2}", 1),
        (24, "The area is 24 m^2.", 1),
        (90, "\\boxed{90^\\circ}", 1),
        (2.5, "\\boxed{2\\frac{1}{2}}", 1),
        (10.5, "\\boxed{2\\frac{1}{2}}", 0),
        (-2.5, "It is -2 1/2 cups.", 1),
        (0.5, "\\boxed{\\frac12}", 1),
        (-5, "It is \u20135.", 1),
        (5, "\\boxed{- 5}", 0),
        (2, "The answer is 2\\sqrt{3}.", 0),
        (3, "So it is $\\sqrt{3}$.", 0),
        (2, "So it is 2x.", 0),
        ("x+5", "5", 0),
        ("x > 3", "3", 0),
        ("x > 3", "Answer: x > 3", 1),
        (49, "So x^2 is 49!", 1),
        (2, "1/0", 0),
        (2, "9" * 100_000, 0),
        (2, "1e999999999 " + "\\boxed{" * 50_000, 0),
    ],
    "math": [
        ("\\frac{1}{2}", "So it is $\\boxed{0.5}$.", 1),
        ("(x+1)^2", "\\boxed{x^2+2x+1}", 1),
        ("2\\sqrt{3}", "The answer is $\\sqrt{12}$.", 1),
        ("It follows that $x = \\boxed{\\frac{3}{4}}$.", "<answer>3/4</answer>", 1),
        (WORKED, "That makes 72.", 1),
        ("\\text{Evelyn}", "\\boxed{Evelyn}", 1),
        ("2\\sqrt{3}", "\\boxed{2}", 0),
        ("2\\sqrt{3}", "The answer is \\sqrt{12}.", 1),
        ("2", "The answer is 2\\sqrt{3}.", 0),
        ("2\\sqrt{3}", "The answer is\n\\[\n\\sqrt{12}\n\\]", 1),
        ("72", "The answer is 72 clips.", 1),
        (1e-05, "\\boxed{10^{-5}}", 1),
        ("2", "\\boxed{2} or \\boxed{3}", 0),
        ("2", "\\boxed{\\frac{", 0),
        ("2", "\\boxed{9^{9^{9^9}}}", 0),
    ],
}


@pytest.mark.parametrize(
    ("name", "answer", "reply", "reward"),
    [(name, *case) for name, cases in CASES.items() for case in cases],
    ids=lambda value: f"{value!a:.30}",
)
def test_a_grader_reads_one_final_answer(name, answer, reply, reward):
    with AgentEnv.from_dataset([{"question": "?", "answer": answer}], reward=name) as env:
        episode = env.episode("train-0")
        episode.next_turn().end(reply)
        assert episode.result().reward == reward


def test_a_grader_by_name_says_what_it_read():
    assert grader("numeric")("So \\boxed{7}.", {"answer": 8}).reason == "The final answer is '7', and wrong."
    with pytest.raises(SetupError, match="Did you mean 'numeric'"):
        grader("number")
