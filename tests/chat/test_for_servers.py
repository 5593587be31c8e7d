"""A server that is told nothing renders as training did, and vLLM is told the parser for the template's calls."""

import pytest

from agentenv_trl.chat.for_servers import standalone_template, vllm_flags
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.core.content import assistant_message
from tests.chat.test_templates import tokenizer_for
from tests.support.training import tiny_tokenizer

OFF, ON = {"enable_thinking": False}, {"enable_thinking": True}
QUESTION = [{"role": "user", "content": "Add."}]
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": {"type": "object"}}}]
PARSERS = {
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "smollm2": "hermes",
    "qwen3_5_think": "qwen3_coder",
    "nemotron_3_nano": "qwen3_coder",
    "glm4moe": "glm47",
    "glm4_7": "glm47",
    "gemma4": "gemma4",
    "lfm2_2_5_v2": "lfm2",
    "gptoss": "openai",
    "llama3_1": "llama3_json",
    "deepseekv3": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v31",
}


def served(renderer, settings, messages, **request):
    template = standalone_template(renderer, settings, has_processor=False)
    options = {"tools": TOOLS, "chat_template": template, "add_generation_prompt": True, "tokenize": False}
    return renderer.tokenizer.apply_chat_template(messages, **options, **request)


@pytest.mark.parametrize("name", PARSERS)
def test_each_family_keeps_its_prompt_and_gets_its_parser(name):
    renderer = Renderer(tokenizer_for(name), OFF)
    assert served(renderer, OFF, QUESTION) == renderer.turns.decode(renderer.prompt_ids(QUESTION, TOOLS))
    assert vllm_flags(renderer, OFF)[:3] == ["--enable-auto-tool-choice", "--tool-call-parser", PARSERS[name]]


def test_a_later_turn_has_the_tokens_that_training_appended():
    """Qwen3's own template would drop the empty `<think>` that the model had before its call."""
    renderer = Renderer(tiny_tokenizer("qwen3"), OFF)
    turn, result = assistant_message(calls=[("add", {"amount": 1})]), {"role": "tool", "name": "add", "content": "1"}
    trained = renderer.prompt_ids(QUESTION, TOOLS) + renderer.turn_ids(turn) + renderer.result_ids([result])
    assert served(renderer, OFF, [*QUESTION, turn, result]) == renderer.turns.decode(trained)
    assert renderer.turns.decode(trained).count("<think>\n\n</think>") == 2


def test_a_request_can_still_turn_thinking_on():
    assert "</think>" not in served(Renderer(tiny_tokenizer("qwen3"), OFF), OFF, QUESTION, **ON)


@pytest.mark.parametrize("value", ['It\'s "{{ 1 }}" %}\n\\é', None, 0.5, [1, {"a": True}]], ids=repr)
def test_a_setting_of_any_kind_stays_what_it_was(value):
    tokenizer = tiny_tokenizer("qwen2_5")
    tokenizer.chat_template = "\n{{ [persona] }}" + tokenizer.chat_template
    settings = {"persona": value, "no name": 1}
    renderer = Renderer(tokenizer, settings)
    assert served(renderer, settings, QUESTION) == renderer.turns.decode(renderer.prompt_ids(QUESTION, TOOLS))


@pytest.mark.parametrize(
    ("name", "settings", "flags"),
    [
        ("qwen3", OFF, '--default-chat-template-kwargs {"enable_thinking": false}'),
        ("qwen3", ON, '--reasoning-parser qwen3 --default-chat-template-kwargs {"enable_thinking": true}'),
        ("qwen3_5_think", {}, "--reasoning-parser qwen3"),
        (None, ON, ""),
    ],
)
def test_only_a_model_that_thinks_gets_a_reasoning_parser(name, settings, flags):
    assert " ".join(vllm_flags(Renderer(tiny_tokenizer(name), settings), settings)[3:]) == flags
