"""A run's sizes come from the model, the tasks and the card. No folder here holds any weights."""

import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import save_file

from agentenv_trl import AgentEnv, SetupError, Task, World, tool
from agentenv_trl.recipe import Options, Run, configure, parse_command_line
from agentenv_trl.recipe.memory import GIB, empty_policy, footprint
from agentenv_trl.runs.summaries import read_summary
from tests.agent.support import ADD, ON_THREADS, TASKS, ask
from tests.agent.test_frameworks import with_openai
from tests.support.shapes import shape_of
from tests.support.training import tiny_tokenizer

T4, L4, A100 = (14.56, 7), (22.0, 8), (79.2, 8)


def qwen(size, **changes):
    config = shape_of(f"Qwen3-{size}")
    config.update(changes)
    return config


def count(model_config, planned):
    return footprint(empty_policy(model_config, planned.options, planned.config), planned.config)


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

    def plan(model_config, prompt="Read.", world=Reader, template="qwen3", agent=None, **settings):
        model_config.save_pretrained(tmp_path / "model")
        tokenizer = tiny_tokenizer()
        tokenizer.chat_template = tokenizer.chat_template if template == "qwen3" else template
        tokenizer.save_pretrained(tmp_path / "model")
        settings |= {"model_name_or_path": str(tmp_path / "model"), "output_dir": str(tmp_path / "run")}
        tasks = [Task(id="short", prompt="Go."), Task(id="long", prompt=prompt)]
        with AgentEnv.agent(agent, tasks, **ON_THREADS) if agent else AgentEnv.local(world, tasks) as env:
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


def test_a_model_that_cannot_be_estimated_keeps_the_default_sizes(card, plan, capsys, monkeypatch):
    card(*A100)
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_config", mock.Mock(side_effect=ValueError("unrecognized"))
    )
    assert rollouts(plan(qwen("1.7B")).config) == 128
    assert "no estimate of this model's memory" in capsys.readouterr().out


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


@pytest.mark.parametrize(
    ("gpu", "name"), [(T4, "Qwen3-1.7B"), (L4, "Qwen3-1.7B"), (L4, "Qwen3.5-2B"), (A100, "Qwen3-8B")]
)
def test_vllm_gets_what_training_leaves_and_they_share_a_surplus(gpu, name, card, plan, capsys):
    card(*gpu)
    config = (planned := plan(shape_of(name))).config
    counted, share = count(shape_of(name), planned), config.vllm_gpu_memory_utilization * gpu[0] * GIB
    assert share > counted.vllm + counted.rollout(config.vllm_max_model_length)
    training = counted.training(config.per_device_train_batch_size * planned.length)
    surplus = max(0, share - counted.vllm - rollouts(config) * counted.rollout(planned.length))
    assert 0.879 < (share + training + surplus) / (gpu[0] * GIB) <= 0.9
    assert surplus > GIB or gpu != A100
    assert (config.use_vllm, config.vllm_enable_sleep_mode, rollouts(config)) == (True, False, 32 if gpu == T4 else 128)
    assert f"vLLM gets {config.vllm_gpu_memory_utilization:.0%} of the card." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("gpu", "name", "step"),
    [(T4, "Qwen3.5-2B", 32), (L4, "Qwen3.5-2B", 128), ((24.5, 8), "Qwen3.5-4B", 32), ((39.4, 8), "Qwen3.5-4B", 128)],
)
def test_vllm_has_a_state_for_each_rollout_of_a_hybrid(gpu, name, step, card, plan):
    card(*gpu)
    config = (planned := plan(shape_of(name))).config
    counted, share = count(shape_of(name), planned), config.vllm_gpu_memory_utilization * gpu[0] * GIB
    assert (config.use_vllm, rollouts(config)) == (True, step)
    assert share > counted.vllm + step * counted.state


def test_vllm_sleeps_where_it_would_not_fit_beside_the_backward_pass(card, plan, capsys):
    card(*L4)
    config = (planned := plan(qwen("1.7B"), max_completion_length=30_000)).config
    share = config.vllm_gpu_memory_utilization * L4[0] * GIB
    assert (config.use_vllm, config.vllm_enable_sleep_mode) == (True, True)
    assert 0.89 < (share + count(qwen("1.7B"), planned).trainer) / (L4[0] * GIB) <= 0.9
    assert "sleeps while the trainer learns" in capsys.readouterr().out
    assert not plan(qwen("1.7B"), max_completion_length=30_000, vllm_enable_sleep_mode=False).config.use_vllm


def test_what_others_hold_of_the_card_comes_out_of_vllms_share_alone(card, plan):
    card(*A100)
    alone = plan(qwen("1.7B"), max_completion_length=8000).config
    card(*A100, taken=20)
    beside = plan(qwen("1.7B"), max_completion_length=8000).config
    assert alone.vllm_gpu_memory_utilization - beside.vllm_gpu_memory_utilization == pytest.approx(0.25, abs=0.015)
    assert beside.per_device_train_batch_size == alone.per_device_train_batch_size


@pytest.mark.parametrize(("stage", "share"), [(1, 1), (2, 1), (3, 0.25)])
def test_only_zero_3_divides_the_weights_among_the_cards(stage, share, card, plan):
    card(*A100)
    planned = plan(qwen("8B"))
    model = empty_policy(qwen("8B"), planned.options, config := planned.config)
    whole, config.deepspeed_plugin = footprint(model, config).trainer, SimpleNamespace(zero_stage=stage)
    with mock.patch.object(type(config), "world_size", 4):
        assert footprint(model, config).trainer - 1.5 * GIB == pytest.approx(share * (whole - 1.5 * GIB))


def test_the_batch_makes_way_for_a_share_that_the_user_sets(card, plan):
    card(*L4)
    planned = plan(qwen("1.7B"), vllm_gpu_memory_utilization=0.6)
    training = count(qwen("1.7B"), planned).training(planned.config.per_device_train_batch_size * planned.length)
    assert training < 0.3 * L4[0] * GIB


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


@pytest.mark.parametrize(("gpu", "name"), [(T4, "Qwen3-4B"), (L4, "Qwen3.5-4B"), (A100, "Qwen3-30B-A3B")])
def test_a_model_that_fits_only_once_goes_on_without_vllm(gpu, name, card, plan, capsys):
    card(*gpu)
    assert not plan(shape_of(name)).config.use_vllm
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


@pytest.mark.slow
def test_a_local_teacher_is_counted_alone_and_beside_the_student(card, plan, tmp_path):
    def taught_by(size, **settings):
        qwen(size).save_pretrained(tmp_path / size)
        tiny_tokenizer().save_pretrained(tmp_path / size)
        return plan(qwen("1.7B"), teacher=str(tmp_path / size), **settings)

    card(*A100)
    alone, taught = plan(qwen("1.7B")), taught_by("8B")
    assert "The teacher's weights add 15.3 GiB to training." in taught.lines
    shares = [each.config.vllm_gpu_memory_utilization for each in (alone, taught)]
    assert (shares[0] - shares[1]) * A100[0] > 14 / 2  # The other half comes out of the surplus that training kept.
    card(*L4)
    with pytest.raises(SetupError, match=r"The student with its teacher does not fit.*--teacher_weight 0"):
        plan(qwen("4B"), teacher=str(tmp_path / "8B"))
    only_plays = taught_by("8B", teacher_weight=0)
    assert only_plays.config.vllm_gpu_memory_utilization == plan(qwen("1.7B")).config.vllm_gpu_memory_utilization
    assert 1 < only_plays.teachers_batch < 32
    card(*T4)
    with pytest.raises(SetupError, match=r"The teacher \S+8B does not fit"):
        taught_by("8B", teacher_weight=0)


def rewriting(task, endpoint):
    """Like smolagents, it writes each call into its history as text of its own."""
    history = task.messages
    while calls := ask(endpoint, history, tools=[ADD]).choices[0].message.tool_calls:
        history += [{"role": "assistant", "content": calls[0].function.arguments}, {"role": "user", "content": "5"}]
    return 0


def forgetting(task, endpoint):
    """It shows the model only the last call."""
    history = task.messages
    while calls := ask(endpoint, history, tools=[ADD]).choices[0].message.tool_calls:
        history = [{"role": "user", "content": f"{task.prompt} You last tried {calls[0].function.arguments}."}]
    return 0


def titling(task, endpoint):
    """Like opencode, it first asks for a title, and only then sends its long prompt."""
    ask(endpoint, [{"role": "system", "content": "Give a title."}, *task.messages])
    ask(endpoint, [{"role": "system", "content": "9" * 3000}, *task.messages])
    return 0


@pytest.mark.parametrize("context", [8192, 2**18])
def test_an_agents_budget_is_the_rest_of_the_context_up_to_a_limit(card, plan, context):
    card(*A100)
    planned = plan(qwen("0.6B", max_position_embeddings=context), agent=with_openai)
    budget = planned.config.max_completion_length
    assert budget == 32_768 if context > 32_768 else context - 1000 < budget < context
    assert (
        f"{budget:,} of play." in planned.lines[0] and planned.config.vllm_max_model_length >= planned.length > budget
    )
    assert not any("segments" in line for line in planned.lines)


def test_an_agents_budget_is_small_on_a_cpu(plan):
    assert plan(qwen("0.6B"), agent=with_openai, use_cpu=True).config.max_completion_length == 4096


def test_without_an_estimate_an_agent_gets_the_usual_budget(card, plan, monkeypatch):
    card(*T4)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_config", mock.Mock(side_effect=ValueError("unknown")))
    planned = plan(qwen("1.7B"), agent=with_openai)
    assert planned.config.max_completion_length == 768 and "the budget stays small" in planned.lines[0]


@pytest.fixture
def start(tmp_path):
    """Opens a run in one and the same folder, by default on an agent."""
    qwen("1.7B").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")

    def start(*flags, env=None, recipes_defaults=None):
        argv = ["--model", str(tmp_path / "model"), "--output_dir", str(tmp_path / "run"), *flags]
        settings = parse_command_line("test", Options, pretrained=recipes_defaults, argv=argv)
        return Run(env or agent, *settings)

    with AgentEnv.agent(with_openai, TASKS, **ON_THREADS) as agent:
        yield start


def budget_of(run):
    """That of its plan, which it stores once it is about to play."""
    run._settle_budget(config := run._plan().config)
    budget = config.max_completion_length
    assert read_summary(run.folder)["settings"]["max_completion_length"] == budget
    return budget


def interrupt(run):
    """Leave the folder as 25 steps would."""
    run.summary |= {"before": {"reward": 0.1}}
    run._save_summary()
    (checkpoint := run.folder / "checkpoint-25").mkdir()
    (checkpoint / "trainer_state.json").write_text('{"global_step": 25}')
    save_file({"weight": torch.zeros(1)}, checkpoint / "model.safetensors")


@pytest.mark.slow
def test_a_resumed_run_keeps_the_budget_that_it_chose(card, start, capsys):
    card(*L4)
    run = start()
    assert run._plan().config.max_completion_length == 32_768
    run._fall_back("it is broken")  # Nothing has been played yet, so the budget may still make room for transformers.
    budget = budget_of(run)
    assert 4096 <= budget < 16_384
    interrupt(run)
    for flags in [(), ("--max_completion_length", str(budget))]:
        run = start(*flags)
        assert budget_of(run) == budget
        assert run._checkpoint and "before" in run.summary and "earlier" not in run.summary
    with pytest.raises(SystemExit):
        start("--max_completion_length", "768")
    assert f"max_completion_length was {budget}, now 768" in capsys.readouterr().err
    run = start("--max_completion_length", "768", "--allow_changes", "true")
    assert "before" not in run.summary and budget_of(run) == budget_of(start()) == 768


def test_a_fallback_after_the_first_figures_keeps_the_budget(card, start):
    card(*L4)
    run = start()
    assert budget_of(run) == 32_768
    run.summary["base"] = {"reward": 0.1}
    run._fall_back("it is broken")
    assert budget_of(run) == 32_768


def test_a_released_run_keeps_its_budget(card, start):
    card(*A100)
    interrupt(run := start("--max_completion_length", "768"))
    summary = read_summary(run.folder)
    summary["made_from"]["release"] = None
    (run.folder / "summary.json").write_text(json.dumps(summary))
    assert budget_of(start()) == 768


def test_a_worlds_run_is_another_one_without_the_budget_that_was_given(card, start):
    card(*A100)
    with AgentEnv.local(Reader, TASKS) as env:
        interrupt(start("--max_completion_length", "2000", env=env))
        with pytest.raises(SetupError, match="max_completion_length was 2000, now 768"):
            start(env=env)


def test_an_agent_keeps_a_recipes_budget(card, start):
    card(*A100)
    assert budget_of(start(recipes_defaults={"max_completion_length": 768})) == 768


def test_an_agent_in_a_mix_raises_no_worlds_budget(card, start, capsys):
    card(*A100)
    parts = {"agent": AgentEnv.agent(with_openai, TASKS, **ON_THREADS), "reader": AgentEnv.local(Reader, TASKS)}
    with AgentEnv.mix(parts) as env:
        assert budget_of(start(env=env)) == 768
    assert "Raise --max_completion_length for its agent" in capsys.readouterr().out


@pytest.mark.parametrize(
    "given",
    [{"vllm_gpu_memory_utilization": 0.4}, {"vllm_enable_sleep_mode": False}, {"per_device_train_batch_size": 4}],
)
def test_an_agents_budget_makes_room_for_the_users_settings(card, plan, given):
    card(*L4)
    assert 2048 <= plan(qwen("1.7B"), agent=with_openai, **given).config.max_completion_length < 20_000


def test_an_agent_is_measured_however_long_it_takes(plan, monkeypatch):
    monkeypatch.setattr("agentenv_trl.inspect.checks.probe.QUICK_SECONDS", 0)
    assert "may start 2 segments" in plan(qwen("0.6B"), agent=titling, use_cpu=True).lines[1]


def test_an_agent_keeps_a_budget_that_was_given(card, plan):
    card(*A100)
    assert plan(qwen("0.6B"), agent=with_openai, max_completion_length=768).config.max_completion_length == 768


@pytest.mark.parametrize(
    ("agent", "use_vllm", "segments", "copies_of_the_play", "least"),
    [
        (with_openai, True, 1, 1, 16_384),
        (with_openai, False, 1, 1, 4096),
        (titling, True, 2, 1.5, 8192),
        (rewriting, True, 32, 2, 4096),
        (forgetting, True, 32, 16, 768),
    ],
)
def test_the_card_holds_an_agents_budget_with_all_its_segments(
    card, plan, agent, use_vllm, segments, copies_of_the_play, least
):
    card(*L4)
    planned = plan(qwen("1.7B"), agent=agent, use_vllm=use_vllm)
    config, size = planned.config, count(qwen("1.7B"), planned)
    budget = config.max_completion_length
    assert any(f"may start {segments} segments" in line for line in planned.lines) == (segments > 1)
    assert least <= budget <= 32_768 and (planned.length - budget > 3000) == (agent is titling)
    beside = use_vllm * (not config.vllm_enable_sleep_mode) * config.vllm_gpu_memory_utilization * L4[0] * GIB
    assert size.training(config.per_device_train_batch_size * budget * copies_of_the_play) + beside < L4[0] * GIB
    assert use_vllm or size.generation(rollouts(config), planned.length) < L4[0] * GIB
