"""On two ranks, groups are skipped and prefixes shared with TRL's own gradient, however the weights are sharded."""

import importlib.util
import json

import pytest
import torch

from tests.support.ranks import run_two_ranks
from tests.trl.family_ranks import CASES, distil

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("strategies", "kinds"),
    [
        (["ddp"], {"MULTI_CPU"}),
        pytest.param(["fsdp", "zero1", "zero2", "zero3"], {"FSDP", "DEEPSPEED"}, marks=pytest.mark.sharded),
    ],
)
def test_the_weights_move_as_under_trl(strategies, kinds, tmp_path):
    if "DEEPSPEED" in kinds and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    run_two_ranks("tests.trl.family_ranks", tmp_path, *strategies)
    alone = torch.tensor(distil("ddp"))
    for rank in (0, 1):
        results, taught = json.loads((tmp_path / f"{rank}.json").read_text()).values()
        for strategy, moved in taught.items():
            assert (torch.tensor(moved) - alone).norm() < 1e-3 * alone.norm(), strategy
        assert len(results) == sum(len(CASES[each]) for each in strategies)
        assert {result["strategy"] for result in results.values()} == kinds
        for case, result in results.items():
            balances_experts = "moe" in case or "gpt_oss" in case
            assert result["error"] < 1e-3 and result["shares"], case
            assert result["tokens"] < (0.7 if balances_experts else 0.45), case
            assert bool(result["empty"]) != balances_experts, case
