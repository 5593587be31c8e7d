"""What this package assumes of TRL. If an upgrade breaks one of these, training would go wrong silently."""

import ast
import inspect
import multiprocessing
import pickle
import re
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import trl
from transformers import Trainer
from trl import GRPOTrainer
from trl.generation.vllm_generation import VLLMGeneration

import agentenv_trl
from agentenv_trl import AgentEnv, SetupError, WorldError, tool
from agentenv_trl.trl import adapter
from agentenv_trl.utils import trl_helpers
from tests.support.recipes import ROOT
from tests.support.training import call, make_trainer, train
from tests.support.vllm_server import use_scripted_server
from tests.support.worlds import Counter, Probe, counter_tasks, play_in_this_process, probe_env

FIX = re.escape(f"pip install trl=={trl_helpers.TESTED_VERSION}")
MAKE_BATCH, SCORE = "_generate_and_score_completions", "_get_per_token_logps_and_entropies"


@pytest.fixture
def alter(monkeypatch, tmp_path):
    """Edits the source of one of TRL's methods, as a new release might. The result is TRL's own code in every way."""

    def alter(name, old, new, cls=GRPOTrainer):
        method = inspect.unwrap(getattr(cls, name))
        source = inspect.getsource(method).replace("super()", f"super({cls.__name__}, self)")
        assert old in source
        path, made = tmp_path / f"{name}.py", {}
        path.write_text(f"class {cls.__name__}:\n{source.replace(old, new)}", "utf-8")
        exec(compile(path.read_text("utf-8"), path, "exec"), method.__globals__, made)
        monkeypatch.setattr(cls, name, getattr(made[cls.__name__], name))

    return alter


def refused(change):
    return pytest.raises(SetupError, match=f"{change}.*{FIX}")


def test_the_version_that_a_refusal_names_is_the_one_that_is_tested():
    assert f"trl=={trl_helpers.TESTED_VERSION}" in (ROOT / "constraints.txt").read_text("utf-8").split()


@pytest.mark.parametrize("name", adapter.METHODS)
def test_a_method_that_is_gone_is_refused(name, monkeypatch):
    monkeypatch.delattr(GRPOTrainer, name)
    with refused(f"`{name}` is gone"):
        adapter.check_trl()


@pytest.mark.parametrize(
    ("method", "old", "new", "change"),
    [
        ("_calculate_rewards", "inputs, prompts, completions,", "inputs, completions, prompts,", "other arguments"),
        ("_tool_call_loop", "count,\n            tool_failure_count,", "count,", "returns other values"),
        ("_tokenize_prompts", "return prompt_ids, images,", "return images, prompt_ids,", "returns other values"),
        ("_compute_loss", SCORE, "_get_logps", f"does not use `{SCORE}`"),
        ("_compute_loss", '"tool_mask"', '"env_mask"', "does not use `tool_mask`"),
        (SCORE, '"support_ids"', '"candidate_ids"', "does not use `support_ids`"),
        ("__init__", "def get_reward(", "def reward_of(", "calls `get_reward` in another way"),
    ],
)
def test_a_method_that_has_changed_is_refused_at_start_up(method, old, new, change, alter):
    alter(method, old, new)
    with probe_env() as env, refused(change):
        make_trainer(env, None)


def refused_transformers(change):
    pin = f"transformers=={adapter.TESTED_TRANSFORMERS}"
    assert pin in (ROOT / "constraints.txt").read_text("utf-8").split()
    return pytest.raises(SetupError, match=f"this transformers .*{change}.*pip install {re.escape(pin)}")


@pytest.mark.parametrize("name", adapter.TRAINER_METHODS)
def test_a_method_that_transformers_has_dropped_is_refused(name, monkeypatch):
    monkeypatch.delattr(Trainer, name)
    with refused_transformers(f"`Trainer.{name}` is gone"):
        adapter.check_trl()


def test_a_method_that_transformers_has_changed_or_no_longer_calls_is_refused(alter):
    alter("_load_best_model", "(self)", "(self, checkpoint)", Trainer)
    alter("_run_epoch", "_maybe_log_save_evaluate", "_after_step", Trainer)
    with refused_transformers("_evaluate` is never called and `Trainer._load_best_model` takes other arguments"):
        adapter.check_trl()


def test_every_private_method_of_transformers_that_the_adapter_names_is_checked():
    named = {node.attr for node in ast.walk(ast.parse(inspect.getsource(adapter))) if isinstance(node, ast.Attribute)}
    assert {name for name in named & vars(Trainer).keys() if re.match("_[a-z]", name)} == adapter.TRAINER_METHODS.keys()


def test_an_attribute_that_is_gone_is_refused(alter):
    for method in ("_init_vllm", "sync_weights", "generate"):
        alter(method, "_llm_weights_sleeping", "_is_asleep", VLLMGeneration)
    with refused("`VLLMGeneration._llm_weights_sleeping` is gone"):
        adapter.check_trl()


def test_a_helper_that_has_moved_or_changed_is_refused(monkeypatch):
    monkeypatch.setattr("trl.trainer.utils.pad", trl_helpers.nanstd)
    with refused("`trl.trainer.utils.pad` takes other arguments"):
        adapter.check_trl()
    monkeypatch.delattr("trl.trainer.utils.pad")
    with refused("`trl.trainer.utils.pad` is gone"):
        adapter.check_trl()


def test_trls_own_trainer_is_refused_if_it_could_no_longer_rank_a_crash(alter):
    alter("__init__", "def get_reward(environments,", "def get_reward(batch,")
    with probe_env() as env, refused("calls `get_reward` in another way"):
        make_trainer(env, None, "trl")


class Outage(Probe):
    @tool
    def connect(self) -> str:
        """Connect."""
        raise WorldError("The line is down.")


def uneven(view):
    """Row 0 is unscored, and the others have rewards and lengths of their own."""
    if view.row == 0:
        return call("connect")
    return call("echo", text="a") if view.turn < view.row else "Bye."


@pytest.mark.parametrize(
    ("method", "old", "new", "change"),
    [
        (
            "_generate",
            "            completion_ids,\n            tool_mask,",
            "tool_mask, completion_ids,",
            "rollouts on",
        ),
        ("_calculate_rewards", "return rewards_per_func", "return rewards_per_func.sum(1)", "all ranks' rewards"),
        (MAKE_BATCH, 'output["tool_mask"]', 'output["env_mask"]', "the columns that we read"),
        (MAKE_BATCH, "return output", 'return output | {"positions": attention_mask}', r"can split \(positions\)"),
        (MAKE_BATCH, '"advantages": advantages', '"advantages": advantages[:, None]', "one advantage for each"),
        (MAKE_BATCH, '"completion_ids": completion_ids', '"completion_ids": completion_ids.flip(1)', "pad prompts"),
        (MAKE_BATCH, '"tool_mask"] = tool_mask', '"tool_mask"] = 1 - tool_mask', "the sampled tokens alone"),
        (MAKE_BATCH, "advantages, nan=0.0", "advantages, nan=-1.0", "the advantage 0"),
        ("_prepare_inputs", "[self._step % self", "[(self._step + 1) % self", "each micro-batch"),
        (SCORE, "return logps,", "return logps[:, 1:],", "a log-probability for each token"),
    ],
)
def test_a_method_that_returns_something_else_stops_the_run_before_it_learns(method, old, new, change, alter):
    alter(method, old, new)
    with probe_env(world=Outage, max_fault_rate=None) as env:
        trainer = make_trainer(env, uneven, rollouts=2, gradient_accumulation_steps=2)
        with refused(f"`{method}` does not .*{change}"):
            trainer.train()
    assert trainer.state.global_step == 0


def test_generation_that_returns_something_else_stops_the_run(alter):
    alter("_generate_single_turn", "logprobs = None  # not used", "logprobs = [[0.0]] * len(prompt_ids)  # not used")
    with probe_env() as env, refused("`_generate_single_turn` does not return each prompt's tokens"):
        train(env, None, max_completion_length=4, trainer_kwargs={"sampler": "trl"})


def test_a_client_that_returns_something_else_stops_the_run():
    with probe_env() as env:
        trainer = make_trainer(env, None)
        client = use_scripted_server(trainer, ["Bye."], "auto")
        generate = client.generate
        client.generate = lambda *arguments, **options: generate(*arguments, **options) | {"logprobs": [[]]}
        with refused("`VLLMClient.generate` does not return"):
            trainer.train()


def private_names():
    classes = (ast.parse(textwrap.dedent(inspect.getsource(cls))) for cls in (GRPOTrainer, VLLMGeneration))
    attributes = (node for cls in classes for node in ast.walk(cls) if isinstance(node, ast.Attribute))
    names = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    return {name for name in {*names, *vars(GRPOTrainer)} if re.match(r"_[a-z]", name)}


def uses_of_trls_inside(path, private):
    """Another class may have a `_tokenizer` of its own, and a model takes `pixel_values` too."""
    is_trainer, handles_batches = path.name == "trainer.py", path.parent.name in ("trl", "learning", "sampling")
    keys = {"prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "advantages"}
    keys |= {"num_items_in_batch", "sampling_mask", "num_images", "num_tiles", "fused_lm_head", "support_ids"}
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        match node:
            case ast.Attribute(value=owner, attr=name) if name in private:
                if is_trainer or ast.unparse(owner) not in ("self", "cls", "super()"):
                    yield name
            case ast.FunctionDef(name=name) if name in private and is_trainer:
                yield name
            case ast.Constant(value=str(text)):
                yield from private & set(re.findall(r"\w+", text))
                if text.startswith("GRPOTrainer.") or re.fullmatch(r"trl(\.\w+){2,}", text):
                    yield text
                if handles_batches and text in keys:
                    yield text
            case ast.ImportFrom(module="trl", names=names):
                yield from (each.name for each in names if each.name not in exported_by_trl())
            case ast.ImportFrom(module=str(module)) | ast.alias(name=module) if module.startswith("trl."):
                yield module


def exported_by_trl():
    return {name for name in trl.__all__ if name not in trl._import_structure}


def test_only_the_adapter_knows_trls_private_names():
    private, own = private_names(), {Path(adapter.__file__), Path(trl_helpers.__file__)}
    paths = Path(agentenv_trl.__file__).parent.rglob("*.py")
    found = {path: uses for path in paths if (uses := set(uses_of_trls_inside(path, private)))}
    assert found.keys() == own, {path: uses for path, uses in found.items() if path not in own}


def test_the_adapter_checks_every_private_name_that_it_uses():
    nodes = ast.walk(ast.parse(inspect.getsource(adapter)))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)} | set(vars(adapter.GRPOAdapter))
    checked = {*adapter.METHODS, *adapter.ATTRIBUTES, *adapter.VLLM_ATTRIBUTES}
    assert used & private_names() <= checked.union(*(method.uses.split() for method in adapter.METHODS.values()))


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
