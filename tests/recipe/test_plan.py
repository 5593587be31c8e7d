"""A run's sizes come from the model, the tasks and the card. No folder here holds any weights."""

import contextlib
from unittest import mock

import pytest
import transformers

from agentenv_trl import AgentEnv, SetupError, Task, World, tool
from agentenv_trl.recipe import Run, configure
from agentenv_trl.recipe.hardware import GIB, footprint
from tests.support.models import tiny_qwen3_5
from tests.support.training import tiny_tokenizer

T4, L4, A100 = (14.56, 7), (22.0, 8), (79.2, 8)
QWEN = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960}
SHAPES = {
    "0.6B": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "1.7B": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
    "4B": {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
}


def qwen(size, **changes):
    return transformers.Qwen3Config(**QWEN | SHAPES[size] | changes, tie_word_embeddings=size != "8B")


class WeightsWantedError(Exception):
    pass


class Reader(World):
    @tool
    def read(self) -> str:
        """Read."""
        return "ok"

    def score(self, reply):
        return 0


class Viewer(Reader):
    def observe(self):
        return "9" * 5000


@pytest.fixture
def plan(tmp_path):
    """Takes a run as far as it goes without weights, and returns its plan."""

    def plan(model_config, prompt="Read.", world=Reader, template="qwen3", **settings):
        model_config.save_pretrained(tmp_path / "model")
        tokenizer = tiny_tokenizer()
        tokenizer.chat_template = tokenizer.chat_template if template == "qwen3" else template
        tokenizer.save_pretrained(tmp_path / "model")
        settings |= {"model_name_or_path": str(tmp_path / "model"), "output_dir": str(tmp_path / "run")}
        with AgentEnv.local(world, [Task(id="short", prompt="Go."), Task(id="long", prompt=prompt)]) as env:
            run = Run(env, *configure("test", **settings))
            with mock.patch("agentenv_trl.recipe.run.load_policy", side_effect=WeightsWantedError):
                with contextlib.suppress(WeightsWantedError):
                    run.trainer  # noqa: B018
                return run._plan()

    return plan


def rollouts(config):
    assert config.generation_batch_size == config.per_device_train_batch_size * config.steps_per_generation
    assert config.steps_per_generation == config.gradient_accumulation_steps
    return config.generation_batch_size


@pytest.mark.parametrize(("size", "billions"), [("0.6B", 0.596), ("1.7B", 1.721), ("8B", 8.191)])
def test_the_footprint_counts_the_weights_and_the_cache(size, billions, card):
    card(*A100)
    counted = footprint(qwen(size), 32, True, configure("test")[1])
    assert (counted.vllm - 1.25 * GIB) / 2e9 == pytest.approx(billions, abs=0.001)
    assert counted.cached_token == 2 * 2 * SHAPES[size]["num_hidden_layers"] * 8 * 128


def test_layers_of_different_sizes_are_counted_one_by_one(card):
    card(*A100)
    sizes = {"head_dim": 16, "global_head_dim": 64, "num_key_value_heads": 1, "num_hidden_layers": 2}
    gemma = transformers.Gemma4TextConfig(layer_types=["sliding_attention", "full_attention"], **sizes)
    assert footprint(gemma, 32, True, configure("test")[1]).cached_token == 2 * 2 * (16 + 64)


def test_a_model_that_cannot_be_estimated_keeps_the_default_sizes(card, plan, capsys, monkeypatch):
    card(*A100)
    monkeypatch.setattr(transformers.AutoModel, "from_config", mock.Mock(side_effect=ValueError("unrecognized")))
    assert rollouts(plan(qwen("1.7B")).config) == 128
    assert "no estimate of this model's memory" in capsys.readouterr().out


def test_linear_attention_needs_no_cache(card):
    card(*A100)
    assert footprint(tiny_qwen3_5(tiny_tokenizer()).config, 32, True, configure("test")[1]).cached_token == 2 * 2 * 32


@pytest.mark.parametrize(("digits", "budget"), [(10, 768), (6000, 768), (10, 9000)])
def test_vllm_has_room_for_the_longest_prompt_and_the_whole_budget(digits, budget, card, plan):
    card(*A100)
    length = plan(qwen("1.7B"), "9" * digits, max_completion_length=budget).config.vllm_max_model_length
    assert digits + budget < length < 2 * (digits + 400) + budget


def test_an_opening_view_gets_room_too(card, plan):
    card(*A100)
    assert plan(qwen("1.7B"), world=Viewer).config.vllm_max_model_length > 5400 + 768


def test_the_context_of_the_model_is_the_limit(card, plan, capsys):
    card(*A100)
    assert plan(qwen("1.7B", max_position_embeddings=700)).config.vllm_max_model_length == 700
    assert "since the context of the model is 700" in capsys.readouterr().out
    with pytest.raises(SetupError, match=r"longest prompt takes 1,\d+ tokens, and --vllm_max_model_length is 512"):
        plan(qwen("1.7B"), "9" * 1000, vllm_max_model_length=512)


@pytest.mark.parametrize(("gpu", "size"), [(T4, "0.6B"), (T4, "1.7B"), (L4, "4B"), (A100, "1.7B"), (A100, "8B")])
def test_vllms_share_holds_its_weights_and_leaves_the_trainer_room(gpu, size, card, plan, capsys):
    card(*gpu)
    config = (planned := plan(qwen(size))).config
    counted, share = footprint(qwen(size), 32, True, config), config.vllm_gpu_memory_utilization * gpu[0] * GIB
    assert share > counted.vllm + config.vllm_max_model_length * counted.cached_token
    learning = config.per_device_train_batch_size * planned.length * counted.learned_token
    assert share + counted.trainer + learning < (0.98 if size == "4B" else 0.9) * gpu[0] * GIB  # 4B only just fits.
    assert (config.use_vllm, rollouts(config)) == (True, 32 if gpu == T4 else 128)
    assert f"vLLM gets {config.vllm_gpu_memory_utilization:.0%} of the card" in capsys.readouterr().out


def test_long_episodes_get_smaller_batches_and_the_same_step(card, plan):
    card(*L4)
    planned = plan(qwen("1.7B"), max_completion_length=8000)
    assert (planned.config.per_device_train_batch_size, rollouts(planned.config)) == (1, 128)
    assert planned.options.warm_start_batch_size == 1


def test_what_the_user_sets_is_kept(card, plan):
    card(*L4)
    given = {"per_device_train_batch_size": 2, "vllm_gpu_memory_utilization": 0.3, "vllm_max_model_length": 9000}
    config = plan(qwen("1.7B"), max_completion_length=8000, **given).config
    assert {name: getattr(config, name) for name in given} == given


@pytest.mark.parametrize(
    ("size", "settings", "fix"),
    [
        ("8B", {}, "smaller --model"),
        ("1.7B", {"use_peft": False}, "Use LoRA"),
        ("4B", {"vllm_fallback": False}, "--vllm_mode server"),
        ("1.7B", {"per_device_train_batch_size": 64}, "Lower --per_device_train_batch_size"),
        ("1.7B", {"vllm_gpu_memory_utilization": 0.2}, "Raise vLLM's share"),
        ("1.7B", {"vllm_gpu_memory_utilization": 0.9}, "Lower --vllm_gpu_memory_utilization"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_before_the_weights(size, settings, fix, card, plan):
    card(*T4)
    with pytest.raises(SetupError, match=f"does not fit.*{fix}"):
        plan(qwen(size), **settings)
    assert plan(qwen(size), skip_checks=["memory"], **settings).config.use_vllm


def test_a_model_that_fits_only_once_goes_on_without_vllm(card, plan, capsys):
    card(*T4)
    assert not plan(qwen("4B")).config.use_vllm
    assert "vLLM cannot start" in capsys.readouterr().out


def test_without_vllm_a_step_is_smaller(card, plan, monkeypatch):
    card(*A100)
    monkeypatch.setattr("agentenv_trl.recipe.run.vllm_problem", lambda: "it is broken")
    config = plan(qwen("1.7B")).config
    assert (config.use_vllm, rollouts(config), config.per_device_eval_batch_size) == (False, 32, 32)
    assert rollouts(plan(qwen("1.7B"), gradient_accumulation_steps=8).config) == 128


@pytest.mark.parametrize(("gpu", "bf16"), [(T4, False), (L4, True)])
def test_gemma_never_gets_fp16(gpu, bf16, card, plan):
    card(*gpu)
    gemma = transformers.Gemma3TextConfig(hidden_size=640, intermediate_size=2048, num_hidden_layers=18)
    config = plan(gemma).config
    assert (config.bf16, config.fp16) == (bf16, False)
    with pytest.raises(SetupError, match="overflows in fp16"):
        plan(gemma, fp16=True)


def test_asking_for_fp16_turns_the_default_bf16_off(card, plan):
    card(*A100)
    config = plan(qwen("1.7B"), fp16=True).config
    assert (config.bf16, config.fp16) == (False, True)


def test_a_template_that_cannot_be_trained_is_refused_before_the_weights(plan):
    template = "{{ tools }}{% for m in messages %}{{ m.role }} {{ m.content }} {{ m.tool_calls }}{% endfor %}"
    with pytest.raises(SetupError, match="template"):
        plan(qwen("0.6B"), template=template)
