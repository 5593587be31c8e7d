"""`agentenv-trl export`: which weights leave, what goes with them, and what is refused."""

import errno
import json
import re
import shutil
import stat
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedModel,
)

from agentenv_trl import AgentEnv, SetupError, Task, compare, evaluate
from agentenv_trl.chat.models import base_model, load_model
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.cli import main
from agentenv_trl.recipe import Options, export_run
from agentenv_trl.recipe.policy import load_policy
from agentenv_trl.runs.as_trained import as_trained
from tests.recipe.export.conftest import SYSTEM, TASKS, Tally, train
from tests.stored import test_stored as stored
from tests.support import vision
from tests.support.training import tiny_model, tiny_tokenizer

IDS = torch.arange(10, 30)[None]


def logits(model):
    with torch.no_grad():
        return model.eval()(IDS).logits.float()


def has_weights_of(export, source, kind=AutoModelForCausalLM):
    assert not (export / "adapter_config.json").exists()
    return torch.allclose(logits(kind.from_pretrained(export)), logits(load_model(source)), atol=1e-5)


def read(path):
    return json.loads(path.read_bytes())


def edit(path, **changes):
    """A value of `None` removes its key."""
    path.write_text(json.dumps({key: value for key, value in (read(path) | changes).items() if value is not None}))


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def exported(finished, tmp_path_factory):
    return export_run(finished, tmp_path_factory.mktemp("exports") / "tally")


def test_the_command_merges_the_adapter_leaves_the_run_alone_and_says_how_to_serve(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    before = files_in(run)
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["export", "run", "--output", "new/my model", "--dtype", "float32"])
    assert has_weights_of(tmp_path / "new/my model", run)
    assert not has_weights_of(tmp_path / "new/my model", run / "warm_start")
    assert (files_in(run), [path.name for path in Path("new").iterdir()]) == (before, ["my model"])
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "  transformers serve 'new/my model'",
        "  vllm serve 'new/my model' --host 127.0.0.1 --enable-auto-tool-choice --tool-call-parser hermes "
        """--default-chat-template-kwargs '{"enable_thinking": false}' --dtype float32""",
    ]


def test_it_has_the_dtype_of_the_run_and_anyone_who_may_read_its_config_may_read_its_weights(exported, finished):
    recorded = read(finished / "summary.json")["after"]["played_with"]
    assert recorded == {"vllm": False, "dtype": "float32", "quantised": False}
    assert has_weights_of(exported, finished) and "(this model)" in card_of(exported)
    assert (read(exported / "config.json")["dtype"], read(exported / "config.json")["use_cache"]) == ("float32", True)
    assert len({stat.S_IMODE(path.stat().st_mode) for path in exported.iterdir()}) == 1


def card_of(export):
    return (export / "README.md").read_text("utf-8")


def played_with(run, **changes):
    after = read(run / "summary.json")["after"]
    edit(run / "summary.json", after=after | {"played_with": after["played_with"] | changes})


def scale_adapter(run, factor):
    adapter = load_file(run / "adapter_model.safetensors")
    scaled = {name: weight * factor if "lora_B" in name else weight for name, weight in adapter.items()}
    save_file(scaled, run / "adapter_model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", None])
def test_a_16_bit_merge_that_keeps_the_adapter_plays_as_the_run_did(dtype, finished, run, tmp_path):
    if dtype:
        played_with(run, dtype=dtype)
    else:  # Earlier releases kept no record, so the base's dtype stands in.
        after = read(run / "summary.json")["after"]
        edit(run / "summary.json", after={name: value for name, value in after.items() if name != "played_with"})
    export = export_run(run, tmp_path / "out")
    assert read(export / "config.json")["dtype"] == (dtype or "bfloat16")
    base, played = (logits(load_model(folder)) for folder in (finished.parent / "base", finished))
    assert (logits(load_model(export)) - played).norm() < 0.02 * (base - played).norm()
    assert "(this model)" in card_of(export) and "--dtype" not in card_of(export)


@pytest.mark.parametrize(
    ("vllm", "played_in", "dtype", "written", "is_measured"),
    [
        (False, "bfloat16", None, "float32", True),
        (False, "bfloat16", "float32", "float32", True),
        (False, "bfloat16", "bfloat16", "bfloat16", False),
        (True, "bfloat16", None, "bfloat16", True),
        (True, "bfloat16", "float32", "float32", False),
        (True, "float16", None, "float16", True),
        (True, "float16", "bfloat16", "bfloat16", False),
    ],
)
def test_an_adapter_that_16_bits_round_away_leaves_as_it_was_measured_or_claims_no_figures(
    vllm, played_in, dtype, written, is_measured, run, tmp_path, capsys
):
    scale_adapter(run, 1e-3)
    played_with(run, vllm=vllm, dtype=played_in)
    export = export_run(run, tmp_path / "out", dtype=dtype)
    printed, card = capsys.readouterr().out, card_of(export)
    assert {weight.dtype for weight in load_file(export / "model.safetensors").values()} == {getattr(torch, written)}
    assert AutoModelForCausalLM.from_pretrained(export).dtype == getattr(
        torch, written
    )  # As `transformers serve` does.
    base, unmerged = (logits(load_model(folder)) for folder in (base_model(str(run)), run))
    assert written != "float32" or (logits(load_model(export)) - unmerged).norm() < 0.1 * (base - unmerged).norm()
    keeps_float32 = [bool(re.search(r"vllm serve .* --dtype float32", text)) for text in (printed, card)]
    assert keeps_float32 == [written == "float32"] * 2
    assert ("So the export is in float32" in printed) == (not vllm and not dtype)
    assert ["After GRPO" in card, "not evaluated" not in card, "claims no figures" not in printed] == [is_measured] * 3


def test_the_way_round_float32_is_named_before_its_memory_is_taken(run, tmp_path, monkeypatch, capsys):
    def run_out_of_memory(model):
        raise MemoryError

    scale_adapter(run, 1e-3)
    played_with(run, dtype="bfloat16")
    monkeypatch.setattr(PreTrainedModel, "float", run_out_of_memory)
    with pytest.raises(MemoryError):
        export_run(run, tmp_path / "out")
    assert "GB of memory. To round it all the same, pass --dtype bfloat16." in capsys.readouterr().out


def test_an_adapter_that_played_on_a_quantised_copy_of_its_base_claims_no_figures(run, tmp_path):
    played_with(run, quantised=True)
    card = card_of(export_run(run, tmp_path / "out"))
    assert "a quantised copy of its base" in card and "After GRPO" not in card


def test_a_plain_load_renders_parses_samples_and_stops_as_training_did(exported, finished):
    tokenizer, tools = AutoTokenizer.from_pretrained(exported), read(exported / "tools.json")
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Count."}]
    prompt = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False)
    assert prompt == Renderer.load(finished, {"enable_thinking": False}).prompt_ids(messages, tools)
    assert tokenizer.decode(prompt).endswith("<think>\n\n</think>\n\n")
    turn = tokenizer.parse_response('<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>', prefix="")
    assert turn["tool_calls"][0]["function"]["name"] == "add"
    sampling = AutoModelForCausalLM.from_pretrained(exported).generation_config
    assert (sampling.do_sample, sampling.temperature, sampling.top_k, sampling.top_p) == (True, 0.9, 0, 1.0)
    assert tokenizer.convert_ids_to_tokens(sampling.eos_token_id) == ["<|endoftext|>", "<|im_end|>"]
    assert as_trained(exported) == as_trained(finished) != {}


def test_an_export_can_be_trained_again(exported, tmp_path):
    assert read(train(tmp_path / "again", exported, warm_start_steps=0, max_steps=1) / "summary.json")["steps"] == 1


def test_what_the_tasks_share_goes_with_the_model_and_their_questions_do_not(exported):
    (tool,) = read(exported / "tools.json")
    assert (tool["function"]["name"], tool["function"]["parameters"]["required"]) == ("add", ["amount"])
    assert (exported / "system_prompt.txt").read_bytes() == SYSTEM.encode()
    assert [name for name, content in files_in(exported).items() if b"Count to" in content] == []


def tasks_of(split, count, system):
    prompts = (
        [{"role": "system", "content": system}, {"role": "user", "content": f"{system} {n}"}] for n in range(count)
    )
    return [Task(id=f"{split}-{n}", split=split, prompt=prompt) for n, prompt in enumerate(prompts)]


def test_nothing_of_a_held_out_task_leaves_and_a_training_split_may_have_any_name(finished, tmp_path, capsys):
    tasks = tasks_of("easy", 2, "Open") + tasks_of("eval", 6, "HELD-OUT")
    run = train(tmp_path / "run", finished.parent / "base", tasks=tasks, split="easy", eval_games=6, warm_start_steps=0)
    summary = read(run / "summary.json")
    assert summary["training_splits"] == {"Tally": "easy"}
    edit(run / "summary.json", training_splits=None)  # As the second release stored it.
    assert files_in(export_run(run, tmp_path / "released"))["system_prompt.txt"] == b"Open"
    summary["made_from"]["worlds"]["Tally"]["the dataset"] = "in other words"
    edit(run / "summary.json", **summary)
    files = files_in(export_run(run, tmp_path / "out"))
    assert files["system_prompt.txt"] == b"Open" and "tools.json" in files
    with AgentEnv.local(Tally, tasks) as env:
        evaluate(env, policy="expert", rollouts=1, output=tmp_path / "games")
    from_held_out = files_in(export_run(run, tmp_path / "other", traces=tmp_path / "games"))
    assert "tools.json" not in from_held_out and "--split easy" in capsys.readouterr().out
    assert [content for content in (*files.values(), *from_held_out.values()) if b"HELD-OUT" in content] == []


def test_the_prompt_of_a_single_task_is_its_own(finished, tmp_path):
    with AgentEnv.local(Tally, TASKS) as env:
        evaluate(env, policy="expert", limit=1, rollouts=2, output=tmp_path / "games")
    files = files_in(export_run(finished, tmp_path / "out", traces=tmp_path / "games"))
    assert files.keys() & {"tools.json", "system_prompt.txt", "request.json"} == {"tools.json"}


def test_a_run_without_traces_says_how_to_get_its_tools_and_a_mix_has_a_folder_for_each_world(run, tmp_path, capsys):
    shutil.rmtree(run / "traces")
    assert not (export_run(run, tmp_path / "without") / "tools.json").exists()
    assert "pass --traces DIR" in capsys.readouterr().out
    private = [[{"role": "system", "content": f"Ann's PIN is {n}."}, {"role": "user", "content": "?"}] for n in (1, 2)]
    worlds = {"own": [Task(id=str(n), prompt=prompt) for n, prompt in enumerate(private)]}
    worlds["same"] = [Task(id=str(n), prompt="Count.") for n in (1, 2)]
    with AgentEnv.mix({name: AgentEnv.local(Tally, tasks) for name, tasks in worlds.items()}) as env:
        evaluate(env, policy="expert", split="train", rollouts=1, output=tmp_path / "games")
    files = files_in(export_run(run, tmp_path / "with", traces=tmp_path / "games") / "worlds")
    assert sorted(files) == ["own/tools.json", "same/request.json", "same/tools.json"]
    assert json.loads(files["same/request.json"])["messages"] == [{"role": "user", "content": "Count."}]
    assert "no worlds/own/system_prompt.txt, since own's system prompt may be a task's own" in capsys.readouterr().out


def test_the_card_has_the_measured_figures_and_no_file_has_a_path_or_a_secret(run, tmp_path):
    summary = read(run / "summary.json")
    after = summary["after"] | {"solve_rate": 0.75, "intervals": {"solve_rate": [0.301, 0.954]}}
    private = {"teacher": "https://llm.internal/v1#big", "source": "/home/ann/mine.py:env", "tasks": "/home/ann/t.csv"}
    made_from = summary["made_from"] | {"worlds": {"https://ann:hunter2@llm.internal/<b>Tally?key=hunter2": {}}}
    edit(run / "summary.json", after=after, settings=summary["settings"] | private, made_from=made_from)
    card = ModelCard.load(export_run(run, tmp_path / "out") / "README.md")
    assert "| **After GRPO (this model)** | 4 | 75.0% (95% interval: 30.1% to 95.4%) |" in card.text
    assert "a supervised warm start and 2 steps of GRPO" in card.text and "`train` tasks" in card.text
    assert compare(run).sentence in card.text and "demonstration" not in card.text and "16-word" not in card.text
    assert (card.data.base_model, card.data.pipeline_tag) == (None, "text-generation")
    secrets = [str(tmp_path.parent), "llm.internal", "/home/ann", "hunter2", "<b>"]
    texts = [content.decode(errors="replace") for content in files_in(tmp_path / "out").values()]
    assert [secret for secret in secrets if any(secret in text for text in texts)] == []


def test_a_base_on_the_hub_is_credited(run, tmp_path):
    summary = read(run / "summary.json")
    settings, made_from = summary["settings"], summary["made_from"] | {"weights": None}
    edit(run / "summary.json", settings=settings | {"model_name_or_path": "Qwen/Qwen3-1.7B"}, made_from=made_from)
    assert ModelCard.load(export_run(run, tmp_path / "out") / "README.md").data.base_model == "Qwen/Qwen3-1.7B"


def stop(run, steps=None):
    """As if it had been stopped in GRPO, perhaps after an earlier end at `steps`. What lies at its top is stale."""
    edit(run / "summary.json", after=None, steps=steps)
    shutil.copy(run / "warm_start/adapter_model.safetensors", run)


@pytest.mark.parametrize("earlier_end", [None, 1])
def test_a_stopped_run_gives_its_last_checkpoint_and_claims_no_figures(earlier_end, run, tmp_path):
    stop(run, earlier_end)
    assert has_weights_of(export_run(run, tmp_path / "out", dtype="float32"), run / "checkpoint-2")
    card = (tmp_path / "out/README.md").read_text("utf-8")
    assert "from step 2, were not evaluated" in card and "this model" not in card


def test_a_torn_checkpoint_is_passed_over_and_at_last_the_warm_start_is_left(run, tmp_path):
    stop(run)
    (run / "checkpoint-2/adapter_model.safetensors").write_bytes(b"torn")
    with pytest.raises(SetupError, match="safetensors is cut short"):
        export_run(run / "checkpoint-2", tmp_path / "2")
    assert has_weights_of(export_run(run, tmp_path / "1", dtype="float32"), run / "checkpoint-1")
    shutil.rmtree(run / "checkpoint-1")
    assert has_weights_of(export_run(run, tmp_path / "0", dtype="float32"), run / "warm_start")
    assert "**Before GRPO (this model)**" in (tmp_path / "0/README.md").read_text("utf-8")
    shutil.rmtree(run / "warm_start")
    with pytest.raises(SetupError, match="saved no weights yet"):
        export_run(run, tmp_path / "none")


def test_a_named_checkpoint_does_not_get_the_figures_of_a_later_one(finished, tmp_path):
    export = export_run(finished / "checkpoint-1", tmp_path / "out", dtype="float32")
    assert has_weights_of(export, finished / "checkpoint-1") and not has_weights_of(export, finished)
    assert "After GRPO" not in (export / "README.md").read_text("utf-8")


def test_the_figures_go_with_the_best_checkpoint_where_the_run_ended_on_that(finished, tmp_path):
    best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    best |= {"metric_for_best_model": "unscored_rate", "greater_is_better": False}  # No later step beats the first's 0.
    run = train(tmp_path / "run", finished.parent / "base", **best)
    shutil.copy(run / "adapter_model.safetensors", run / "checkpoint-2")  # Equal weights do not make it the result.
    result, first, last = (
        card_of(export_run(run / part, tmp_path / f"out-{part}")) for part in ("", "checkpoint-1", "checkpoint-2")
    )
    assert all("1 steps of GRPO" in card and "**After GRPO (this model)**" in card for card in (result, first))
    assert "from step 2, were not evaluated" in last and "After GRPO" not in last


def test_a_full_fine_tune_keeps_its_weights_and_its_borrowed_template(tmp_path):
    tiny_model(tokenizer := tiny_tokenizer(None)).bfloat16().save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    run = train(tmp_path / "run", tmp_path / "base", use_peft=False, max_steps=1)
    export = export_run(run, tmp_path / "out")
    assert (export / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
    assert AutoTokenizer.from_pretrained(export).chat_template == Renderer.load(tmp_path / "base").template
    assert "(this model)" in card_of(export) and "adapter" not in card_of(export)
    assert "After GRPO" not in card_of(export_run(run, tmp_path / "rounded", dtype="bfloat16"))
    with pytest.raises(SetupError, match="has no base"):
        export_run(run, tmp_path / "other", base=str(tmp_path / "base"))


@pytest.mark.parametrize("kind", ["smolvlm", "llava"])
def test_a_vision_models_processor_shows_images_as_training_did(kind, tmp_path):
    """SmolVLM borrows a template that knows no images, and this Llava has one of its own."""
    for part in getattr(vision, kind)().values():
        part.save_pretrained(tmp_path / "base")
    run = train(tmp_path / "run", tmp_path / "base", warm_start_steps=0, max_steps=1)
    export = export_run(run / "checkpoint-1", tmp_path / "out")
    assert has_weights_of(export, run, AutoModelForImageTextToText)
    assert not has_weights_of(export, tmp_path / "base", AutoModelForImageTextToText)
    blocks = [{"type": "text", "text": "What is "}, {"type": "image", "image": vision.grey(9)}]
    messages = [{"role": "system", "content": [{"type": "text", "text": SYSTEM}]}, {"role": "user", "content": blocks}]
    tools, processor = read(export / "tools.json"), AutoProcessor.from_pretrained(export)
    (served,) = processor.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=True)
    assert list(served) == Renderer.load(run).prompt_ids(messages, tools)
    assert ModelCard.load(export / "README.md").data.pipeline_tag == "image-text-to-text"


def test_an_adapter_on_a_quantised_base_is_added_to_the_values_that_it_stood_for(finished, run, tmp_path):
    base = shutil.copytree(finished.parent / "base", tmp_path / "fp8")
    weights = load_file(base / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights |= {name: (weights[name] * 64).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.full((1, 1), 1 / 64)}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    edit(base / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    edit(run / "adapter_config.json", base_model_name_or_path=str(base))
    export = export_run(run, tmp_path / "out", dtype="float32")
    assert "quantization_config" not in read(export / "config.json")
    assert has_weights_of(export, run) and not has_weights_of(export, finished)


def test_an_adapter_names_the_revision_of_its_base(finished, tmp_path, monkeypatch):
    config = type("Config", (), {"bf16": False, "fp16": False, "trust_remote_code": False})
    config.model_init_kwargs = {"revision": "v2"}
    load_policy(str(finished.parent / "base"), Options(lora_r=2), config).save_pretrained(tmp_path)
    asked = []
    loader = lambda name, **keywords: asked.append(keywords["revision"]) or tiny_model(tiny_tokenizer())  # noqa: E731
    monkeypatch.setattr("agentenv_trl.chat.models.create_model_from_path", loader)
    load_model(tmp_path)
    assert asked == ["v2"]


@pytest.mark.parametrize(("release", "name"), stored.stored("project/runs/*"))
def test_a_run_that_a_release_stored_exports_from_a_project_that_has_moved(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored.HERE / release / "project", tmp_path / "project"))
    export, checkpoint = export_run(f"runs/{name}", "out"), Path(f"runs/{name}/checkpoint-2")
    edit(checkpoint / "adapter_config.json", base_model_name_or_path="model")
    assert has_weights_of(export, checkpoint)
    assert read(export / "tools.json")[0]["function"]["name"] == {"counter": "add", "wordle": "guess"}[name]
    assert ModelCard.load(export / "README.md").data.base_model is None


def test_a_base_that_is_gone_can_be_named_and_one_with_other_weights_is_refused(finished, run, tmp_path):
    gone = str(tmp_path / "gone/base")
    edit(run / "adapter_config.json", base_model_name_or_path=gone)
    edit(run / "summary.json", settings=read(run / "summary.json")["settings"] | {"model_name_or_path": gone})
    with pytest.raises(SetupError, match="Say where it is with --base"):
        export_run(run, tmp_path / "out")
    tiny_model(tiny_tokenizer()).save_pretrained(tmp_path / "other")
    with pytest.raises(SetupError, match="has other weights"):
        export_run(run, tmp_path / "out", base=str(tmp_path / "other"))
    moved = shutil.copytree(finished.parent / "base", tmp_path / "moved")
    assert has_weights_of(export_run(run, tmp_path / "out", base=str(moved), dtype="float32"), finished)
    assert "(this model)" in card_of(tmp_path / "out")


def test_a_stand_in_for_a_base_on_the_hub_cannot_be_checked_and_claims_no_figures(finished, run, tmp_path, capsys):
    summary, name = read(run / "summary.json"), "Qwen/Qwen3-1.7B"
    settings, made_from = summary["settings"] | {"model_name_or_path": name}, summary["made_from"] | {"weights": None}
    edit(run / "summary.json", settings=settings, made_from=made_from)
    edit(run / "adapter_config.json", base_model_name_or_path=name)
    card = card_of(export_run(run, tmp_path / "out", base=str(finished.parent / "base")))
    assert "could not be checked" in capsys.readouterr().out and "could not be checked" in card
    assert "After GRPO" not in card and compare(run).sentence not in card


@pytest.mark.parametrize(
    ("run_name", "output", "keywords", "message"),
    [
        ("nowhere", "out", {}, "nowhere holds no run"),
        ("run/traces", "out", {}, "holds no run"),
        ("run", "run", {}, "is not an empty folder"),
        ("run", "run/summary.json", {}, "is not an empty folder"),
        ("run", "run/summary.json/out", {}, "nothing was exported"),
        ("run", "out", {"dtype": "int8"}, "--dtype is one of"),
        ("run", "out", {"public": True}, "--public is for the repository of --push"),
        ("run", "out", {"traces": "nowhere"}, "no traces below"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(run_name, output, keywords, message, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(SetupError, match=message):
        export_run(run_name, output, **keywords)
    assert files_in(tmp_path) == before and not Path("out").exists()


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "tokenizer.json"])
def test_a_file_that_is_cut_short_is_an_error_that_names_the_run(name, run, tmp_path):
    (run / name).write_bytes((run / name).read_bytes()[:50])
    with pytest.raises(SetupError, match=re.escape(str(run))):
        export_run(run, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [run]


@pytest.mark.parametrize("trouble", ["a full disk", "Ctrl-C", "somebody's file"])
def test_a_folder_is_never_half_written_or_overwritten(trouble, finished, tmp_path, monkeypatch):
    def after_the_weights(*arguments):
        if trouble != "somebody's file":
            raise KeyboardInterrupt if trouble == "Ctrl-C" else OSError(errno.ENOSPC, "No space left on device")
        (tmp_path / "out/README.md").write_text("Mine.")

    (tmp_path / "out").mkdir()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt if trouble == "Ctrl-C" else SetupError):
        patch.setattr("agentenv_trl.recipe.export.keep_as_trained", after_the_weights)
        export_run(finished, tmp_path / "out")
    assert files_in(tmp_path) == ({"out/README.md": b"Mine."} if trouble == "somebody's file" else {})
    (tmp_path / "out/README.md").unlink(missing_ok=True)
    assert (export_run(finished, tmp_path / "out") / "model.safetensors").exists()
