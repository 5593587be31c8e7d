"""A hybrid goes through a whole recipe on the fast path."""

import json

import pytest

from tests.support.models import tiny_qwen3_5
from tests.support.recipes import run_recipe
from tests.support.training import tiny_tokenizer


@pytest.mark.slow
def test_a_model_in_the_shape_of_qwen3_5_runs_the_wordle_recipe_with_no_fallback(tmp_path, caplog):
    (tokenizer := tiny_tokenizer("qwen3_5_think")).save_pretrained(tmp_path / "model")
    tiny_qwen3_5(tokenizer).save_pretrained(tmp_path / "model")
    run_recipe("grpo_wordle", model=tmp_path / "model", output_dir=tmp_path / "run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["steps"], {"base", "warm_start", "before", "after"} <= summary.keys()) == (2, True)
    fallbacks = ("Generating in lockstep", "Learning a", "Computing a shared")
    assert [message for message in caplog.messages if message.startswith(fallbacks)] == []
