"""A warm start is copied only when all that it was made from is known by content."""

import shutil

import pytest
from peft import LoraConfig, get_peft_model

from agentenv_trl import AgentEnv, serving
from agentenv_trl.chat.models import base_model, load_model
from agentenv_trl.recipe import Run, configure, warm_start
from tests.recipe.test_stopping import warmed_up
from tests.recipe.test_train_command import summary
from tests.support.chat_server import chat_server
from tests.support.recipes import SMALL
from tests.support.worlds import Counter, counter_tasks

SIZES = {"warm_start_steps": 1, "warm_start_games": 4, "max_completion_length": 64}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def copies(monkeypatch):
    """A function that says whether a new run copies its warm start. If not, an empty one stands for the training."""

    def supervise(load, dataset, options, config, save_to, key, say, record):
        record(0.0)
        save_to.mkdir()

    def run(env=None, **settings):
        folders.append(f"outputs/{len(folders)}")
        settings = SMALL | SIZES | {"output_dir": folders[-1], "learning_rate": 1e-5 * len(folders)} | settings
        with env or AgentEnv.local("catch") as env, Run(env, *configure("game", **settings)) as run:
            run.warm_start()
        return "copied_from" in summary(run.folder)["warm_start"]

    folders = []
    monkeypatch.setattr(warm_start, "supervise", supervise)
    return run


@pytest.fixture
def publish(tiny, tmp_path, monkeypatch):
    """A function that moves `main` of the Hub's `some/model`, as the cache holds it, to a commit."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache/models--some--model"
    (repository / "refs").mkdir(parents=True)

    def move_main(commit):
        shutil.copytree(tiny, repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)

    return move_main


def edit(file):
    file.write_text(file.read_text() + " ")


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer.json", "config.json"])
def test_every_file_of_a_model_counts(file, tiny, copies):
    assert [copies(model_name_or_path=str(tiny)) for _ in range(2)] == [False, True]
    edit(tiny / file)
    assert not copies(model_name_or_path=str(tiny))


def test_a_name_on_the_hub_counts_by_its_commit(publish, copies):
    publish("a" * 40)
    assert [copies(model_name_or_path="some/model") for _ in range(2)] == [False, True]
    publish("b" * 40)
    assert not copies(model_name_or_path="some/model")
    pinned = {"model_name_or_path": "some/model", "model_init_kwargs": {"revision": "a" * 40}}
    assert not copies(**pinned)
    publish("c" * 40)
    assert copies(**pinned)


def test_the_base_of_an_adapter_counts(tiny, tmp_path, copies):
    get_peft_model(load_model(tiny), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    assert [copies(model_name_or_path="adapter") for _ in range(2)] == [False, True]
    load_model(tiny).half().save_pretrained(tmp_path / "retrained")
    shutil.copy(tmp_path / "retrained/model.safetensors", tiny)
    assert not copies(model_name_or_path="adapter")


def test_a_local_teacher_is_known_and_a_served_one_is_not(tiny, copies, monkeypatch):
    with AgentEnv.local("catch") as env:
        monkeypatch.setattr(warm_start.WarmStart, "games", warm_start.expert_games(env, 4))
    local = {"teacher": str(tiny), "teacher_weight": 0}
    assert [copies(**local), copies(**local)] == [False, True]
    edit(tiny / "chat_template.jinja")
    assert not copies(**local)
    with chat_server(lambda request: "") as server:
        served = {"teacher": server.options["base_url"], "teacher_weight": 0}
        assert [copies(**served), copies(**served)] == [False, False]


def test_a_teacher_that_plays_no_games_does_not_count(tiny, copies):
    assert not copies(model_name_or_path=str(tiny))
    assert copies(model_name_or_path=str(tiny), teacher=str(tiny), teacher_games=0)


def test_a_served_world_is_not_known(copies, monkeypatch):
    with AgentEnv.local("catch") as env:
        monkeypatch.setattr(warm_start.WarmStart, "games", warm_start.expert_games(env, 4))
    with serving(Counter, tasks=counter_tasks()) as url:
        assert [copies(AgentEnv.open(url)) for _ in range(2)] == [False, False]


def test_a_run_that_must_not_resume_copies_nothing(copies):
    assert [copies(), copies(resume_from_checkpoint="false"), copies()] == [False, False, True]


def test_a_copied_adapter_finds_its_base_after_the_project_has_moved(tiny, tmp_path, monkeypatch):
    settings = SIZES | {"model_name_or_path": "tiny", "use_peft": True}
    shutil.copytree(tiny, tmp_path / "old/tiny")
    monkeypatch.chdir(tmp_path / "old")
    warmed_up(**settings)
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))
    folder = warmed_up(**settings, learning_rate=1e-6)
    assert "copied_from" in summary(folder)["warm_start"]
    assert base_model(str(folder / "warm_start")) == str(tmp_path / "new/tiny")
