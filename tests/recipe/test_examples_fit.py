"""By the plan's own count, every example that trains fits a card of 24 GB, with LoRA in 16 bits and vLLM."""

import json
import re
import shlex

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from agentenv_trl.recipe import Options, configure, parse_command_line
from agentenv_trl.recipe.memory import GIB, footprint
from agentenv_trl.recipe.plan import Plan, Rollouts
from tests.support.recipes import ROOT
from tests.support.shapes import shape_of

L4 = (22.0, 8)  # Of the cards sold as 24 GB, this one has the least.
PROMPT = 512
PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
BLOCKS = [(page.name, code) for page, text in PAGES.items() for code in re.findall(r"```python\n(.*?)```", text, re.S)]
for notebook in sorted((ROOT / "notebooks").glob("*.ipynb")):
    cells = json.loads(notebook.read_text("utf-8"))["cells"]
    BLOCKS += [(notebook.name, "".join(cell["source"])) for cell in cells if cell["cell_type"] == "code"]
TRAINERS = [pytest.param(code, id=name) for name, code in BLOCKS if "Trainer(" in code]
CONFIGURED = [
    pytest.param(call, id=name)
    for name, code in BLOCKS
    for call in re.findall(r"\bconfigure\([^()]*\)", code)
    if '"scratch"' not in call
]
COMMANDS = [line for text in PAGES.values() for line in re.findall(r"^.*agentenv.trl train (\S.*)", text, re.M)]
FLAGS = sorted({" ".join(re.findall(r"--(?:model|max.completion.length|lora.r) [\w./-]+", line)) for line in COMMANDS})


@pytest.fixture(autouse=True)
def on_an_l4(card, tmp_path, monkeypatch):
    card(*L4)
    monkeypatch.chdir(tmp_path)


def assert_planned_with_vllm(options, config):
    planned = Plan(options, config, shape_of(options.model_name_or_path), PROMPT, Rollouts(), use_vllm=True)
    assert any(line.startswith("Training takes") for line in planned.lines)
    assert options.use_peft and planned.config.use_vllm and planned.config.bf16


def test_the_examples_are_found():
    assert min(len(TRAINERS), len(CONFIGURED), len(FLAGS)) >= 2


@pytest.mark.parametrize("code", TRAINERS)
def test_a_trainer_fits_with_the_sizes_that_it_gives(code, tmp_path, monkeypatch):
    given = {}

    class Trainer:
        def __init__(self, model, args, peft_config, train_dataset, **others):
            given.update(name=model, args=args, lora=peft_config)

        def train(self):
            pass

    monkeypatch.setattr("agentenv_trl.AgentGRPOTrainer", Trainer)
    (tmp_path / "questions.jsonl").write_text('{"question": "What is 6 * 7?", "answer": "42"}\n')
    exec(code, {})
    args = given["args"]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(shape_of(given["name"]), dtype=args.model_init_kwargs["dtype"])
        counted = footprint(get_peft_model(model, given["lora"]), args)
    assert (args.use_vllm, args.vllm_mode, args.bf16, model.dtype) == (True, "colocate", True, torch.bfloat16)
    share, length = args.vllm_gpu_memory_utilization * L4[0] * GIB, PROMPT + args.max_completion_length
    assert counted.training(args.per_device_train_batch_size * length) + share < 0.9 * L4[0] * GIB
    assert counted.vllm + counted.rollout(args.vllm_max_model_length) < share
    assert length < args.vllm_max_model_length


@pytest.mark.parametrize("call", CONFIGURED)
def test_a_run_fits(call):
    assert_planned_with_vllm(*eval(call, {"configure": configure, "SETTINGS": {}}))


@pytest.mark.parametrize("flags", FLAGS)
def test_a_command_fits(flags, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train", *shlex.split(flags)])
    assert_planned_with_vllm(*parse_command_line("train", Options))
