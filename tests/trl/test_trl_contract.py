"""What this package assumes of TRL. If an upgrade breaks one of these, training would go wrong silently."""

import ast
import inspect
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from trl import GRPOTrainer

import agentenv_trl
from agentenv_trl import AgentEnv, SetupError
from agentenv_trl.trl import trainer as ours
from tests.support.training import call, train
from tests.support.worlds import Counter, counter_tasks, play_in_this_process, probe_env


def test_the_installed_trl_passes_the_start_up_check():
    assert ours.check_trl() is None


@pytest.mark.parametrize("name", ours.PRIVATE_METHODS)
def test_a_moved_method_is_refused_at_start_up(name, monkeypatch):
    monkeypatch.delattr(GRPOTrainer, name)
    with pytest.raises(SetupError, match=name):
        ours.check_trl()


def test_trls_private_names_are_used_in_one_module_and_all_are_checked():
    source = inspect.getsource(GRPOTrainer)
    theirs = {node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)}
    private = {name for name in theirs if name.startswith("_") and not name.startswith("__")}
    used = {node.attr for node in ast.walk(ast.parse(inspect.getsource(ours))) if isinstance(node, ast.Attribute)}
    assert used & private <= {*ours.PRIVATE_METHODS, *ours.PRIVATE_ATTRIBUTES}
    for path in Path(agentenv_trl.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Attribute) and "trainer" in ast.unparse(node.value).lower():
                assert node.attr not in private or path == Path(ours.__file__), f"{path}: {node.attr}"


def test_trl_sees_the_tools_and_nothing_else():
    with AgentEnv.local(Counter, counter_tasks()) as env:
        functions = [name for name, _ in inspect.getmembers(env.factory, inspect.isfunction)]
        assert [name for name in functions if not name.startswith("_")] == ["add", "get_reward", "reset"]
        assert inspect.iscoroutinefunction(env.factory().add)
        assert not inspect.iscoroutinefunction(env.factory().reset)
        assert env.counts["episodes"] == 0  # TRL builds an instance at start-up, which must cost nothing


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_pooled_instances_start_afresh_and_reward_functions_see_them(trainer):
    seen = []

    def spy(environments, task_id, **kwargs):
        seen.extend(map(id, environments))
        return [0] * len(task_id)

    with probe_env() as env:
        run = train(env, [call("echo", text="a")], trainer, steps=3, trainer_kwargs={"reward_funcs": spy})
    assert run.rewards == pytest.approx([0.1] * 12)
    assert len(set(seen)) == 4
    assert [event for event, _ in env.events].count("close") == 12


def test_classes_pickle_to_themselves_here_and_work_in_a_spawned_process():
    with AgentEnv.local(Counter, counter_tasks()) as env:
        assert pickle.loads(pickle.dumps(env.factory)) is env.factory
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            assert pool.submit(play_in_this_process, env.factory).result() == ("count = 3", 1)


def test_an_interrupted_step_leaves_no_episode_open():
    def script(view):
        raise KeyboardInterrupt

    with probe_env() as env:
        with pytest.raises(KeyboardInterrupt):
            train(env, script)
        assert all(episode.outcome.result(30).fault for episode in list(env.suites[0].supervisor.episodes))
    assert env.counts["aborted"] == 4
