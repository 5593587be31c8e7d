"""Environment classes in the rollout loop of TRL's `AsyncGRPOTrainer`, which lives in a spawned process."""

import contextlib
import functools
import itertools
import math
import multiprocessing.connection
import queue
import threading
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
from accelerate import PartialState
from trl import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, AsyncRolloutWorker

from agentenv_trl import AgentEnv, Task
from tests.support import spawned_worlds
from tests.support.generation_server import generation_server
from tests.support.spawned_worlds import CRASH, Adder, PlainAdder
from tests.support.training import call, tiny_tokenizer

WAIT = 40
GROUP = 3
NO_PEEK = [{"role": "*", "action": "disable", "tools": ["peek"]}]
WORTH = {"Full.": 1, "Blind.": 10, "Plain.": 100}


@pytest.fixture(autouse=True)
def _accelerate_state():
    PartialState(cpu=True)  # TRL's logger needs one


def adders(folder, world=Adder, blind=True):
    tasks = [Task(id="full", prompt="Full.", config={"worth": 1})]
    tasks += [Task(id="blind", prompt="Blind.", config={"worth": 10}, access=NO_PEEK)] * blind
    return AgentEnv.local(world, tasks, world_kwargs={"folder": folder})


def plain_adders(folder):
    rows = [{"prompt": "Plain.", "worth": 100}]
    return AgentEnv.wrap(functools.partial(PlainAdder, folder), rows, faults=ConnectionError)


def marks(folder):
    return [path.suffix for path in folder.iterdir()]


@contextlib.contextmanager
def loop_arguments(env, script, folder):
    tokenizer = tiny_tokenizer()
    with generation_server(tokenizer, script) as url:
        config = AsyncGRPOConfig(
            output_dir=folder,
            vllm_server_base_url=url,
            num_generations=GROUP,
            max_concurrent_rollouts=GROUP,
            chat_template_kwargs={"enable_thinking": False},
            use_cpu=True,
            bf16=False,
        )
        yield {
            "config": config,
            "model_name": "stand-in",
            "dataset": env.dataset,
            "reward_funcs": [],
            "processing_class": tokenizer,
            "eos_token_ids": [tokenizer.eos_token_id],
            "environment_factory": env.factory,
        }


def first_amount(sample):
    return sample.completion[0]["tool_calls"][0]["function"]["arguments"]["amount"]


def test_classes_and_dict_factories_play_in_a_spawned_process_and_are_torn_down_at_its_exit(tmp_path):
    with adders(tmp_path, blind=False) as one, adders(tmp_path) as several, plain_adders(tmp_path) as wrapped:
        assert isinstance(one.factory, type) and isinstance(several.factory, dict)
        work = [(env.factory, row) for env in (one, several, wrapped) for row in env.dataset]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            assert child.submit(spawned_worlds.play, work).result(WAIT) == [2, 2, 20, 200]
        assert marks(tmp_path) == [".closed"] * 12


@pytest.mark.parametrize("ending", ["stop", "sigterm"])
@pytest.mark.slow
def test_the_worker_scores_rightly_leaves_faults_unscored_and_tears_down_when_it_ends(ending, tmp_path):
    amounts = {prompt: itertools.cycle([1, 2, CRASH]) for prompt in WORTH}
    hold, held, release = threading.Event(), threading.Event(), threading.Event()

    def script(view):
        prompt = next(prompt for prompt in WORTH if prompt in view.text)
        assert ("peek" in [tool["name"] for tool in view.tools]) == (prompt == "Full.")
        if view.turn and hold.is_set():
            held.set()
            release.wait(WAIT)
        return "Done." if view.turn else call("add", amount=next(amounts[prompt]))

    (folder := tmp_path / "marks").mkdir()
    env = AgentEnv.mix({"world": adders(folder), "plain": plain_adders(folder)})
    with env, loop_arguments(env, script, tmp_path) as arguments:
        worker = AsyncRolloutWorker(**arguments)
        worker.start()
        child = worker._process
        try:
            samples = [worker.rollout_buffer.get(timeout=WAIT) for _ in range(3 * GROUP)]
            hold.set()
            assert held.wait(WAIT) and ".open" in marks(folder)
            if ending == "sigterm":  # as when the trainer exits, or the worker does not stop in time
                child.terminate()
            else:
                worker._stop_event_mp.set()
                release.set()
            drain(worker, child)
        finally:
            release.set()
            worker.stop()
    assert child.exitcode == (0 if ending == "stop" else 143)
    assert set(marks(folder)) == {".closed"}
    assert {sample.prompt[-1]["content"] for sample in samples} == set(WORTH)
    for sample in samples:
        amount, reward = first_amount(sample), sample.metrics["reward_trained"]
        assert sample.advantage == pytest.approx({1: -1, 2: 1, CRASH: 0}[amount])
        assert math.isnan(reward) if amount == CRASH else reward == amount * WORTH[sample.prompt[-1]["content"]]


def drain(worker, child):
    """A process cannot exit while what it has queued is unread."""
    readers = {worker.rollout_buffer._reader: worker.rollout_buffer, worker.metrics_queue._reader: worker.metrics_queue}
    while child.sentinel not in (ready := multiprocessing.connection.wait([child.sentinel, *readers], WAIT)):
        assert ready
        for reader in ready:
            readers[reader].get(timeout=WAIT)
    child.join()


def test_one_get_reward_never_ends_another_episode(tmp_path):
    scored, amounts = threading.Event(), itertools.cycle([1, 2, 3])

    class Telling(Adder):
        def score(self, reply):
            scored.set()
            return super().score(reply)

    def script(view):
        if not view.turn:
            return call("add", amount=next(amounts))
        if view.results in (["count = 2"], ["count = 3"]):  # these play on only once the third has been scored
            assert scored.wait(WAIT)
            return call("add", amount=10)
        return "Done."

    with adders(tmp_path, Telling, blind=False) as env, loop_arguments(env, script, tmp_path) as arguments:
        loop = AsyncRolloutLoop(
            **arguments,
            rollout_buffer=queue.Queue(),
            model_version_value=SimpleNamespace(value=0),
            token_allowance=SimpleNamespace(value=1),  # one group
            heartbeat_value=SimpleNamespace(value=0),
            failed_event=threading.Event(),
            exception_info_queue=queue.Queue(),
            metrics_queue=queue.Queue(),
        )
        thread = threading.Thread(target=loop._run)
        thread.start()
        try:
            samples = [loop.rollout_buffer.get(timeout=WAIT) for _ in range(GROUP)]
        finally:
            loop._loop.call_soon_threadsafe(loop._stop_event.set)
            thread.join()
    assert {first_amount(sample): sample.metrics["reward_trained"] for sample in samples} == {1: 1, 2: 12, 3: 13}
