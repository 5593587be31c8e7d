import itertools

import pytest

from agentenv_trl import SetupError
from tests.support.training import call, make_trainer, spell
from tests.support.vllm_server import use_scripted_server
from tests.support.worlds import Probe, probe_env


@pytest.mark.parametrize("sampler", ["trl", "auto"])
def test_stops_drafts_and_log_probabilities(sampler):
    draft = f"<think>\nPerhaps {spell(call('crash'), '')}"

    def script(view):
        if "Task 0." in view.text:
            return call("win")
        if view.text.endswith(draft):
            return ["No.\n</think>", call("echo", text="a")]
        return "Bye." if view.turn else draft

    with probe_env() as env:
        trainer = make_trainer(env, None, chat_template_kwargs={})
        client = use_scripted_server(trainer, script, sampler, stop_token_ids=[7], stop=["<done>"])
        trainer.train()
    assert trainer.run.rewards == pytest.approx([1, 1, 0.1, 0.1])
    sizes = [(request["prompts"], request["n"]) for request in client.requests]
    assert sizes == ([(2, 2), (2, 1), (2, 1)] if sampler == "trl" else [(1, 1)] * 8)
    if sampler == "trl":
        assert client.requests[0]["max_tokens"] > client.requests[1]["max_tokens"] > client.requests[2]["max_tokens"]
    assert client.requests[0]["stop"] == ["</tool_call>"]
    assert client.requests[0]["stop_token_ids"] == [trainer.processing_class.eos_token_id, 7]
    (batch,) = trainer.run.batches
    sampled = batch["tool_mask"] * batch["completion_mask"]
    assert batch["sampling_per_token_logps"].equal(-(batch["completion_ids"] * sampled).float())
    kept = batch["completion_mask"].bool()
    assert batch["sampling_mask"][..., 0][kept].equal(batch["completion_ids"][kept])


def test_each_request_brings_a_seed_of_its_own_which_follows_from_the_runs():
    def seeds(seed):
        with probe_env() as env:
            trainer = make_trainer(env, None, rollouts=8, seed=seed)
            client = use_scripted_server(trainer, [call("echo", text="a")], "auto")
            trainer.train()
        return {request["seed"] for request in client.requests}

    first = seeds(1)
    assert len(first) == 16 and all(0 <= seed < 2**63 for seed in first)
    assert seeds(1) == first and seeds(2).isdisjoint(first)


def test_differing_prompts_within_a_group_are_refused():
    numbers = itertools.count()

    class Unseeded(Probe):
        def observe(self):
            return f"Puzzle {next(numbers)}"

    with probe_env(world=Unseeded) as env:
        trainer = make_trainer(env, None)
        use_scripted_server(trainer, [])
        with pytest.raises(SetupError, match=r"(?s)different prompts.*Puzzle"):
            trainer.train()


def test_a_failed_reset_does_not_give_its_group_the_wrong_prompt():
    numbers = itertools.count()

    class FirstFails(Probe):
        async def observe(self):
            if next(numbers) == 0:
                raise OSError("no view")
            return "A room."

    with probe_env(world=FirstFails, reset_retries=0, max_concurrent_resets=1) as env:
        trainer = make_trainer(env, None)
        use_scripted_server(trainer, lambda view: call("win") if "A room." in view.text else "Lost.")
        trainer.train()
    assert trainer.run.rewards == [None, 1, 1, 1]
