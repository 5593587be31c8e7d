"""`export --push` and `save_run`, through the real client to a stand-in Hub."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from agentenv_trl import AgentEnv, SetupError, evaluate
from agentenv_trl.recipe import export_run, save_run
from agentenv_trl.recipe.policy import load_policy
from agentenv_trl.runs.as_trained import as_trained
from tests.recipe.export.conftest import train
from tests.recipe.export.test_export import files_in
from tests.support.chat_server import chat_server, completion
from tests.support.hub import Repository
from tests.support.worlds import Counter, counter_tasks


@pytest.mark.parametrize("public", [False, True])
def test_the_whole_folder_goes_to_a_repository_that_is_private_unless_asked(public, hub, finished, tmp_path, capsys):
    export = export_run(finished, tmp_path / "out", push="me/tally", public=public)
    assert hub.repositories == {"me/tally": Repository(not public, files_in(export))}
    assert f"Uploaded to {hub.url}/me/tally, which is {'public' if public else 'private'}." in capsys.readouterr().out


def test_a_model_on_the_hub_is_played_as_it_was_trained(hub, finished, tmp_path):
    export = export_run(finished, tmp_path / "out", push="me/tally")
    save_run(finished, hub_repo="me/saved")
    hub.repositories["me/plain"] = Repository(False)
    assert as_trained("me/tally") == as_trained("me/saved") == as_trained(finished) != {}
    assert as_trained("me/plain") == as_trained("me/missing") == as_trained("not a/name/at all") == {}
    once = {"limit": 1, "rollouts": 1, "progress": False}
    with AgentEnv.local(Counter, counter_tasks()) as env, chat_server(lambda request: completion("Hi.")) as server:
        assert evaluate(env, "me/tally", **once).as_trained == evaluate(env, export, **once).as_trained != {}
        # A server may give any name to any model.
        assert evaluate(env, **server.options | once | {"model": "me/tally"}).as_trained == {}


def test_an_earlier_adapter_would_be_loaded_in_its_place_and_so_goes(hub, finished, tmp_path):
    earlier = dict.fromkeys(["adapter_config.json", "model-00001-of-00002.safetensors", "LICENSE"], b"old")
    hub.repositories["me/tally"] = Repository(True, earlier)
    export = export_run(finished, tmp_path / "out", push="me/tally")
    assert hub.repositories["me/tally"].files == files_in(export) | {"LICENSE": b"old"}


@pytest.mark.parametrize(
    ("name", "public", "message"),
    [
        ("me/open", False, "exists and is public, so nothing was sent"),
        ("me/closed", True, "exists and is private"),
        ("not a/name/at all", False, "is not the name of a repository"),
    ],
)
def test_a_repository_that_will_not_do_is_refused_before_any_work(name, public, message, hub, finished, tmp_path):
    hub.repositories |= {"me/open": Repository(False), "me/closed": Repository(True)}
    with pytest.raises(SetupError, match=message):
        export_run(finished, tmp_path / "out", push=name, public=public)
    assert not any(tmp_path.iterdir()) and not any(each.files for each in hub.repositories.values())


def test_a_missing_login_is_named(hub, finished, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    with pytest.raises(SetupError, match="hf auth login"):
        export_run(finished, tmp_path / "out", push="me/tally")
    assert not any(tmp_path.iterdir())


def test_a_failed_upload_leaves_the_export_and_names_a_command_that_makes_the_same_upload(hub, finished, tmp_path):
    hub.repositories["me/tally"] = Repository(
        True, dict.fromkeys(["adapter_config.json", "worlds/a/tools.json"], b"old")
    )
    hub.takes_commits = False
    with pytest.raises(SetupError, match="storage limit") as failure:
        export_run(finished, tmp_path / "my model", push="me/tally")
    hub.takes_commits = True
    program, *words = shlex.split(str(failure.value).rpartition("run: ")[2])
    stand_in = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home")}
    stand_in |= {f"HF_HUB_DISABLE_{name}": "1" for name in ("XET", "UPDATE_CHECK", "TELEMETRY")}
    subprocess.run([Path(sys.executable).with_name(program), *words], env=os.environ | stand_in, check=True)
    assert hub.repositories["me/tally"] == Repository(True, files_in(tmp_path / "my model"))


def test_no_card_of_a_run_on_a_local_base_has_its_path_or_calls_it_none(hub, finished):
    save_run(finished, hub_repo="me/tally")
    sent = hub.repositories["me/tally"].files["README.md"].decode()
    assert "trained with GRPO" in sent and "More Information Needed" not in sent
    cards = [sent, *(path.read_text("utf-8") for path in finished.glob("*/README.md"))]
    assert len(cards) == 4  # The warm start and each checkpoint have one too.
    assert [word for card in cards for word in (str(finished.parent), "base_model", "[None]") if word in card] == []


def test_the_card_of_a_warm_started_run_credits_a_base_on_the_hub(finished, tmp_path, monkeypatch):
    def as_if_from_the_hub(*arguments):
        model = load_policy(*arguments)
        model.config.name_or_path = "Qwen/Qwen3-1.7B"
        return model

    monkeypatch.setattr("agentenv_trl.recipe.run.load_policy", as_if_from_the_hub)
    card = ModelCard.load(train(tmp_path / "run", finished.parent / "base", max_steps=1) / "README.md")
    assert card.data.base_model == "Qwen/Qwen3-1.7B" and "fine-tuned version of [Qwen/Qwen3-1.7B]" in card.text


def test_save_run_sends_no_transcript_and_never_to_a_public_repository(hub, finished):
    hub.repositories["me/open"] = Repository(False)
    with pytest.raises(SetupError, match="exists and is public"):
        save_run(finished, hub_repo="me/open")
    save_run(finished, hub_repo="me/tally")
    sent = hub.repositories["me/tally"]
    assert sent.private and "adapter_model.safetensors" in sent.files and not hub.repositories["me/open"].files
    assert [name for name, content in sent.files.items() if b"Count to" in content] == []
