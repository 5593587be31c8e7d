import asyncio
import multiprocessing
import pickle
import random
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentenv_trl import AgentEnv, Fleet, FleetWorld, SetupError, Simulator, Task, ToolError, WorldError, tool
from agentenv_trl.worlds.catch import Catch, CatchSimulator

WAIT = 30
NEVER = 1000
"""A time to gather so long that a step runs only when every active slot has called."""


class Chaos(Simulator):
    """A noisy logistic map, in which the smallest slip grows."""

    def __init__(self, slots):
        super().__init__(slots)
        self.x, self.rngs = np.zeros((slots, 1)), [None] * slots

    def reset(self, starts, mask):
        for slot in np.flatnonzero(mask):
            self.rngs[slot] = np.random.default_rng(starts[slot])
            self.x[slot] = self.rngs[slot].random()
        return self.x

    def step(self, actions, mask):
        push = np.array([[actions[slot] * self.rngs[slot].random()] for slot in np.flatnonzero(mask)])
        self.x[mask] = (3.99 * self.x[mask] * (1 - self.x[mask]) + push) % 1
        return self.x


class SlowChaos(Chaos):
    def reset(self, starts, mask):
        yield
        super().reset(starts, mask)
        yield
        return self.x


class Sums(Simulator):
    """Adds up actions. A `threading.Event` as an action holds the step, and as a start makes the reset slow."""

    def __init__(self, slots):
        super().__init__(slots)
        self.sums, self.masks, self.threads = [0] * slots, [], {threading.current_thread()}
        self.entered, self.closed = threading.Event(), False

    def reset(self, starts, mask):
        for slot in np.flatnonzero(mask):
            while isinstance(starts[slot], threading.Event) and not starts[slot].wait(0.001):
                self.entered.set()
                yield
            self.sums[slot] = starts[slot] if isinstance(starts[slot], int) else 0
        return self.sums

    def step(self, actions, mask):
        self.masks.append(mask.tolist())
        self.threads.add(threading.current_thread())
        for slot in np.flatnonzero(mask):
            if isinstance(actions[slot], threading.Event):
                self.entered.set()
                assert actions[slot].wait(WAIT)
            else:
                self.sums[slot] += int(actions[slot])
        return [ToolError("too large") if total > 100 else total for total in self.sums]

    def close(self):
        self.threads.add(threading.current_thread())
        self.closed = True


class Adder(FleetWorld):
    @tool(mistakes=ValueError)
    async def add(self, amount: str) -> int:
        """Add."""
        return await self.step_slot(amount)

    async def score(self, reply):
        return self.state


TASKS = [Task(id="t", prompt="")]


def results(futures):
    return [future.result(WAIT) for future in futures]


def sums(slots, **options):
    made = []
    fleet = Fleet(lambda slots: made.append(Sums(slots)) or made[0], slots, **options)
    results(fleet.reset_all([0] * slots))
    return fleet, made[0]


def test_calls_that_arrive_together_are_one_masked_step():
    fleet, simulator = sums(3, gather_seconds=NEVER)
    with fleet:
        assert results([fleet.step(slot, slot + 1) for slot in range(3)]) == [1, 2, 3]
    assert simulator.masks == [[True] * 3]
    assert simulator.closed
    [thread] = simulator.threads
    assert not thread.is_alive()


def test_a_stopped_slot_holds_nobody_up_and_is_soon_not_waited_for():
    fleet, simulator = sums(2)
    with fleet:
        assert [fleet.step(0, 1).result(WAIT) for _ in range(3)] == [1, 2, 3]
        fleet._simulator_thread._gather_seconds = NEVER
        assert fleet.step(0, 1).result(WAIT) == 4
    assert simulator.masks == [[True, False]] * 4


def test_a_reset_drains_only_its_own_slot():
    fleet, simulator = sums(2)
    with fleet:
        running = fleet.step(0, gate := threading.Event())
        assert simulator.entered.wait(WAIT)
        dropped, kept = [fleet.step(0, 1), fleet.step(0, 1)], [fleet.step(1, 1), fleet.step(1, 1)]
        reset, after = fleet.reset(0, 50), fleet.step(0, 5)
        gate.set()
        assert [future.exception(WAIT).cause for future in dropped] == ["slot_reset"] * 2
        assert results([running, *kept, reset, after]) == [0, 1, 2, 50, 55]


def test_a_slow_reset_holds_only_its_own_slot():
    fleet, simulator = sums(2, gather_seconds=NEVER)
    with fleet:
        reset = fleet.reset(0, gate := threading.Event())
        assert simulator.entered.wait(WAIT)
        held = fleet.step(0, 7)
        assert [fleet.step(1, 1).result(WAIT) for _ in range(3)] == [1, 2, 3]
        assert not reset.done() and not held.done()
        gate.set()
        assert reset.result(WAIT) == 0
        assert results([fleet.step(1, 1), held]) == [4, 7]


@pytest.mark.parametrize("simulator", [Chaos, SlowChaos])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["step"] * 6 + ["reset", "wait", "all"]), st.integers(0, 3), st.integers(0, 99)),
        max_size=50,
    )
)
def test_any_interleaving_matches_independent_simulators(simulator, operations):
    log = [[] for _ in range(4)]
    with Fleet(simulator, 4, gather_seconds=0.0002) as fleet:
        for kind, slot, value in [("all", 0, 0), *operations]:
            if kind == "all":
                for each, future in enumerate(fleet.reset_all(range(value, value + 4))):
                    log[each].append(("reset", value + each, future))
            elif kind == "wait":
                log[slot][-1][2].result(WAIT)
            else:
                log[slot].append((kind, value, getattr(fleet, kind)(slot, value)))
        for commands in log:
            alone = Chaos(1)
            for index, (kind, value, future) in enumerate(commands):
                if future.exception(WAIT) is None:
                    expected = getattr(alone, kind)([value], np.array([True]))[0]
                    assert future.result().tobytes() == expected.tobytes()
                else:  # only a later reset of this very slot may drop a command
                    assert future.exception().cause == "slot_reset"
                    assert any(later == "reset" for later, _, _ in commands[index + 1 :])


@pytest.mark.parametrize("slot", [-1, 2, True, np.True_, 1.0, "0", None])
def test_slot_ids_are_validated(slot):
    with Fleet(Sums, 2) as fleet:
        for command in (fleet.step, fleet.reset):
            with pytest.raises(SetupError, match="from 0 to 1"):
                command(slot, 0)
        assert fleet.reset(np.int64(1), 3).result(WAIT) == 3


def test_misuse_is_refused_in_words():
    with pytest.raises(SetupError, match="whole number"):
        Fleet(Sums, 0)
    with pytest.raises(SetupError, match="Simulator class"):
        Fleet(Sums(1), 1)
    with Fleet(lambda slots: 1 / 0, 1) as fleet, pytest.raises(SetupError, match="Cannot build"):
        fleet.reset(0, 0).result(WAIT)
    with Fleet(lambda slots: np.zeros(slots), 1) as fleet, pytest.raises(SetupError, match="subclass of Simulator"):
        fleet.reset(0, 0).result(WAIT)
    with Fleet(Sums, 2) as fleet:
        with pytest.raises(SetupError, match="has not been reset"):
            fleet.step(0, 1)
        with pytest.raises(SetupError, match="one start for each"):
            fleet.reset_all([0])
        with pytest.raises(SetupError, match="is leased"):
            fleet.step(fleet.lease().slot, 1)
    with pytest.raises(SetupError, match="closed"):
        fleet.reset(0, 0)
    with AgentEnv.local(Adder, TASKS) as env, pytest.raises(SetupError, match="world_kwargs"):
        env.episode("t").result()


def test_an_old_lease_cannot_touch_the_slots_next_game():
    with Fleet(Sums, 1) as fleet:
        (old := fleet.lease()).release()
        new = fleet.lease()
        new.reset(5).result(WAIT)
        old.release()
        with pytest.raises(WorldError, match="released"):
            old.step(1)
        assert (new.step(1).result(WAIT), fleet.free_slots) == (6, 0)


def test_whose_fault_a_failure_is():
    with Fleet(Sums, 1) as fleet, AgentEnv.local(Adder, TASKS, world_kwargs={"fleet": fleet}) as env:
        episode = env.episode("t")
        assert episode.call("add", amount="200") == "Error: too large"
        episode.call("add", amount="no number")  # a shared call fails for all in it, whatever `mistakes` says
        assert episode.result().crash.cause == "ValueError"
        episode = env.episode("t")
        assert episode.call("add", amount="1") == "1"
        results(fleet.reset_all([0]))
        episode.call("add", amount="1")
        assert episode.result().fault.cause == "slot_reset"


class Hanging(FleetWorld):
    def __init__(self, fleet, gate):
        self.fleet, self.gate = fleet, gate

    @tool(mistakes=TimeoutError)
    async def add(self, hang: bool) -> int:
        """Add 1, or hold the simulator."""
        return await self.step_slot(self.gate if hang else 1)

    @tool(mistakes=TimeoutError)
    async def add_forever(self) -> int:
        """Take quick steps without end."""
        while True:
            await self.step_slot(0)

    async def score(self, reply):
        return self.state


def hanging_games(env, count):
    games = [env.episode("t")._episode for _ in range(count)]
    results(game.opened for game in games)
    return games


@pytest.mark.parametrize("alone", [False, True])
def test_a_step_that_hangs_is_late_for_the_slots_in_it_and_a_fault_for_those_behind(alone):
    (fleet, simulator), gate = sums(4, gather_seconds=0 if alone else NEVER), threading.Event()
    with fleet, AgentEnv.local(Hanging, TASKS, world_kwargs={"fleet": fleet, "gate": gate}, tool_timeout=0.5) as env:
        culprit, *others = hanging_games(env, 4)
        calls = [culprit.call("add", {"hang": True})]
        assert not alone or simulator.entered.wait(WAIT)
        results([*calls, *(game.call("add", {"hang": False}) for game in others)])
        outcomes = results([game.end() for game in (culprit, *others)])
        gate.set()
    assert [outcome.reward for outcome in outcomes] == [0, *[None if alone else 0] * 3]
    assert not alone or {outcome.fault.cause for outcome in outcomes[1:]} == {"simulator_timeout"}


def test_time_in_the_queue_behind_a_slow_step_does_not_count():
    class Patient(Hanging):
        @tool(timeout=1)
        async def wait_and_add(self) -> int:
            """Take most of the deadline, and then step."""
            await asyncio.sleep(0.7)
            asyncio.get_running_loop().call_later(0.7, gate.set)
            return await self.step_slot(1)

    (fleet, simulator), gate = sums(2, gather_seconds=0), threading.Event()
    with fleet, AgentEnv.local(Patient, TASKS, world_kwargs={"fleet": fleet, "gate": gate}) as env:
        slow, bystander = hanging_games(env, 2)
        slow.call("add", {"hang": True})
        assert simulator.entered.wait(WAIT)
        assert results([bystander.call("wait_and_add", {})]) == ["1"]


def test_a_slots_own_commands_are_no_queue():
    class Hasty(Hanging):
        @tool(timeout=0.3)
        async def add_in_three_loops(self) -> None:
            """Always have a command waiting."""
            await asyncio.gather(*(self.add_forever() for _ in range(3)))

    with Fleet(Sums, 1) as fleet, AgentEnv.local(Hasty, TASKS, world_kwargs={"fleet": fleet, "gate": None}) as env:
        (episode := env.episode("t")).call("add_in_three_loops")
        assert episode.result().crash.cause == "DeadlineError"


def test_a_call_that_takes_too_many_shared_steps_is_the_models_own_mistake():
    with (
        Fleet(Sums, 2) as fleet,
        AgentEnv.local(Hanging, TASKS, world_kwargs={"fleet": fleet, "gate": None}, tool_timeout=1) as env,
    ):
        games = hanging_games(env, 2)
        assert results([game.call("add_forever", {}) for game in games]) == ["Error: no answer within 1 s"] * 2
        assert [outcome.reward for outcome in results([game.end() for game in games])] == [0, 0]


def test_a_slot_that_is_taken_away_after_a_missed_deadline_is_still_a_fault():
    with (
        Fleet(Sums, 1) as fleet,
        AgentEnv.local(Hanging, TASKS, world_kwargs={"fleet": fleet, "gate": None}, tool_timeout=0.5) as env,
    ):
        episode = env.episode("t")
        assert episode.call("add_forever").startswith("Error: no answer")
        results(fleet.reset_all([0]))
        episode.call("add", hang=False)
        assert episode.result().reward is None


def test_too_few_slots_is_an_error_but_a_closing_episode_holds_none():
    gate = threading.Event()

    class SlowToClose(Adder):
        async def close(self):
            await asyncio.to_thread(gate.wait, WAIT)

    with Fleet(Sums, 1) as fleet, AgentEnv.local(SlowToClose, TASKS, world_kwargs={"fleet": fleet}) as env:
        first = env.episode("t")
        first.next_turn()
        with pytest.raises(SetupError, match="All 1 slots"):
            env.episode("t").next_turn()
        first.result(teardown=False)
        assert env.episode("t").call("add", amount="2") == "2"
        gate.set()


def test_a_batch_of_rollouts_steps_once_for_each_turn():
    async def turn(rollouts):
        return await asyncio.gather(*(rollout.add(amount=str(index)) for index, rollout in enumerate(rollouts)))

    with Fleet(Sums, 32, gather_seconds=NEVER) as fleet:
        with AgentEnv.local(Adder, TASKS, world_kwargs={"fleet": fleet}) as env:
            rollouts = [env.factory() for _ in range(32)]
            for rollout in rollouts:
                rollout.reset(task_id="t")
            results(rollout._episode.opened for rollout in rollouts)
            for _ in range(3):
                asyncio.run(turn(rollouts))
            assert [rollout.get_reward() for rollout in rollouts] == [3 * index for index in range(32)]
        assert (fleet.steps, fleet.free_slots) == (3, 32)


def play_catch(factory):
    rollout = factory()
    view = rollout.reset(task_id="t")
    return view, asyncio.run(rollout.move(direction="right")), rollout.get_reward()


def test_a_fleet_pickles_into_another_process_and_to_itself_in_this_one():
    task = Task(id="t", prompt="", config={"ball": 3, "paddle": 2, "height": 1})
    with Fleet(CatchSimulator, 2) as fleet, AgentEnv.local("catch", [task], world_kwargs={"fleet": fleet}) as env:
        here = play_catch(env.factory)
        assert pickle.loads(pickle.dumps(fleet)) is fleet
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            assert pool.submit(play_catch, env.factory).result() == here == ("ball 3, paddle 2, height 1", "Caught.", 1)


def toward(view):
    ball, paddle = (int(part.split()[-1]) for part in view.split(",")[-3:-1])
    return "left" if ball < paddle else "right" if ball > paddle else "stay"


def test_every_catch_task_can_be_won_but_not_by_standing_still():
    with AgentEnv.local("catch") as env:
        assert len({str(task.config) for task in env.tasks.values()}) == len(env.tasks)
        for name in env.tasks:
            with env.episode(name) as episode:
                view = episode.next_turn().prompt
                while not episode.over:
                    view = episode.call("move", direction=toward(view))
                assert episode.result().reward == 1
            with env.episode(name) as episode:
                while not episode.over:
                    episode.call("move", direction="stay")
                assert episode.result().reward <= 0.25
    if thread := Catch.fleet._simulator_thread._thread:
        thread.join(WAIT)
    assert (Catch.fleet._simulator_thread._thread, Catch.fleet.free_slots) == (None, Catch.fleet.slots)


def test_catch_draws_a_start_from_the_seed_and_refuses_a_bad_one():
    tasks = [Task(id="seeded", prompt=""), Task(id="bad", prompt="", config={"ball": 7, "paddle": 0, "height": 2})]
    with AgentEnv.local("catch", tasks) as env:
        assert env.episode("seeded").next_turn().prompt == env.episode("seeded").next_turn().prompt
        with pytest.raises(SetupError, match="from 0 to 6"):
            env.episode("bad").result()


def test_the_catch_expert_heads_for_the_ball():
    world = Catch()
    world.state = (5, 2, 3)
    assert next(world.expert(random.Random(0))) == ("move", {"direction": "right"})


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_catch_trains_grpo_steps_with_just_enough_slots(trainer):
    from tests.support.training import call, train

    def script(view):
        if view.results[-1:] in (["Caught."], ["Missed."]) or (view.turn == 0 and view.row % 2):
            return "Done."
        return call("move", direction=toward(view.text[view.text.rindex("ball ") :].splitlines()[0]))

    with Fleet(CatchSimulator, 4) as fleet, AgentEnv.local("catch", world_kwargs={"fleet": fleet}) as env:
        run = train(env, script, trainer, steps=2)
    assert run.rewards == [1, 0] * 4
    assert run.log["grad_norm"] > 0
