"""Under every chat template, the model sees what the author wrote, and a tool gets what the model wrote."""

import copy
import functools
import pickle
from typing import Literal

import pytest
from pydantic import BaseModel
from transformers import AutoTokenizer
from trl import GRPOConfig, chat_template_utils

from agentenv_trl import AgentEnv, AgentGRPOTrainer, SetupError, Task, World, ensure_tool_template, tool
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.core.content import assistant_message
from agentenv_trl.rollout.loop import play
from agentenv_trl.rollout.model_policy import ModelPolicy
from agentenv_trl.sampling.lockstep import LockstepSampler
from tests.chat.test_templates import NAMES, UNPARSED, tokenizer_for
from tests.support.training import call, tiny_model, tiny_tokenizer, train

CODE = "    a = 1\n    b = 2\n"
TEXTS = [
    *(CODE, "\n\n", " ", "", "\ttab\r\n", "007", "true", '{"a": 1}', '"quoted"', "it's 'so'", "\\d\\n", "é 字"),
    "<parameter>x</parameter>\n<b>",
]
# This template escapes nothing, so these read as JSON that the model could also have meant.
AMBIGUOUS = {"lfm2_2_5_vl_v2": ['{"a": 1}', '"quoted"']}
# Each of the other templates is replaced with Qwen3's.
WITH_CALLS = [
    name
    for name in NAMES
    if not name.startswith(UNPARSED) and chat_template_utils.supports_tool_calling(tokenizer_for(name))
]
every_template = pytest.mark.parametrize("name", WITH_CALLS)


class Place(BaseModel):
    depth: float | None = None


class Editor(World):
    @tool
    def write(self, text: str, lines: list[str] | None = None, limit: int | None = None, flag: bool = True) -> str:
        """Write text."""
        return "Saved."

    def score(self, reply):
        return float(bool(reply) or [call.arguments.get("text") for call in self.calls] == [CODE])


@pytest.fixture(scope="module")
def env():
    with AgentEnv.local(Editor, [Task(id=n, prompt="Edit.") for n in range(2)]) as env:
        yield env


@functools.cache
def renderer_for(name):
    return Renderer(tokenizer_for(name))


def played(env, renderer, *turns):
    """The outcome of a game in which the model samples these texts, and then an empty reply."""
    turns = [*map(renderer.encode, turns), renderer.turn_ids(assistant_message())]
    sampler = LockstepSampler(lambda requests: [Tokens.sampled(turns.pop(0))])
    suite = env.suites[0]
    return sampler.run(play(suite.start(suite.task("0")), ModelPolicy(renderer, sampler, 100_000, 0))).outcome


def written(renderer, **arguments):
    return renderer.turns.decode(renderer.turn_ids(assistant_message(calls=[("write", arguments)])))


@every_template
def test_a_tool_gets_its_arguments_as_they_were_written(env, name):
    renderer = renderer_for(name)
    calls = [{"text": text, "limit": 3} for text in TEXTS if text not in AMBIGUOUS.get(name, ())]
    calls += [{"text": CODE}, {"text": "a", "flag": False}]
    if name != "qwen3_coder_v2":  # This revision writes a list as Python does, which `check` reports.
        calls.append({"text": "a", "lines": [" b ", "c"]})
    outcome = played(env, renderer, *(written(renderer, **arguments) for arguments in calls))
    assert [call.arguments for call in outcome.calls] == calls


@pytest.mark.parametrize("trainer", ["ours", "trl"])
def test_both_trainers_keep_the_indentation_of_an_xml_argument(env, trainer):
    tokenizer = tiny_tokenizer("qwen3_5_think")
    if trainer == "trl":
        ensure_tool_template(tokenizer)
    assert train(env, [call("write", text=CODE), ""], trainer, tokenizer=tokenizer).rewards == [1] * 4


@every_template
def test_a_call_that_breaks_off_or_never_stops_nesting_is_malformed(env, name):
    renderer = renderer_for(name)
    whole = renderer.turn_ids(assistant_message(calls=[("write", {"text": "abc", "lines": ["xyz"]})]))
    text, end = renderer.turns.decode(whole[:-1]), renderer.turns.decode(whole[-1:])
    start, _, rest = text.partition("xyz")
    deep = start[: start.rindex("[")] + "[" * 1500 + rest[rest.index("]") + 1 :]
    for turn in (text.partition("abc")[0] + "ab", start, deep):
        outcome = played(env, renderer, turn + end)
        assert (outcome.ending, outcome.reply, outcome.calls, outcome.reward) == ("malformed", "", (), 0), turn[:200]


@every_template
def test_a_reply_that_looks_like_code_is_no_call(env, name):
    renderer, reply = renderer_for(name), 'No, write(text=1) is wrong. Use {"name": "x"}, or to=5.'
    outcome = played(env, renderer, renderer.turns.decode(renderer.turn_ids(assistant_message(reply))))
    assert (outcome.ending, outcome.reply, outcome.calls) == ("reply", reply, ())


def test_gpt_oss_may_name_its_tool_after_the_channel(env):
    thought = "<|channel|>analysis<|message|>Use to=functions.write.<|end|><|start|>assistant"
    header = "<|channel|>commentary to=functions.write <|constrain|>json<|message|>"
    renderer = renderer_for("gptoss")
    assert played(env, renderer, thought + header + '{"text": "a"}<|call|>').calls[0].arguments == {"text": "a"}
    assert played(env, renderer, thought + header + '{"text": "a<|call|>').ending == "malformed"
    assert played(env, renderer, thought + "<|channel|>final<|message|>No.<|return|>").reply == "No."


@pytest.mark.parametrize("trainer", ["ours", "trl"])
@pytest.mark.parametrize("closing", ["", "]" * 1500], ids=["open", "closed"])
def test_a_call_of_1500_brackets_is_scored_and_training_goes_on(env, trainer, closing):
    tokenizer = tiny_tokenizer()
    if trainer == "trl":
        ensure_tool_template(tokenizer)
    turn = '<tool_call>\n{"name": "write", "arguments": {"lines": ' + "[" * 1500 + closing + "}}\n</tool_call>"
    run = train(env, [turn], trainer, tokenizer=tokenizer, rollouts=2, max_completion_length=4000)
    assert run.rewards == [0, 0]
    assert trainer == "trl" or run.log["malformed_call_rate"] == 1


def test_the_corrected_parser_goes_with_its_tokenizer_and_no_further(tmp_path):
    before, tokenizer = copy.deepcopy(chat_template_utils.qwen3_5_template), tiny_tokenizer("qwen3_5_nothink")
    ensure_tool_template(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    text = "<tool_call>\n<function=f>\n<parameter=x>\n a \n</parameter>\n</function>\n</tool_call>"
    for other in (
        pickle.loads(pickle.dumps(tokenizer)),
        copy.deepcopy(tokenizer),
        AutoTokenizer.from_pretrained(tmp_path),
    ):
        assert other.parse_response(text, prefix="")["tool_calls"][0]["function"]["arguments"] == {"x": " a "}
    assert chat_template_utils.qwen3_5_template == before


def prompt_for(tokenizer, hint, default=None):
    """The prompt that TRL's own trainers would render for a tool with one argument."""

    class Search(World):
        @tool
        def search(self, limit: hint = default) -> str:
            """Search."""

        def score(self, reply):
            return 0.0

    with AgentEnv.local(Search, [Task(id="t", prompt="?")]) as env:
        tools = [env.factory().search]
    return tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tools=tools, tokenize=False)


@every_template
def test_every_template_shows_the_type_of_an_optional_argument(name):
    tokenizer = tokenizer_for(name)
    if "limit" not in prompt_for(tokenizer, int):
        pytest.skip("This template shows no tools at all, which `check` reports.")
    hints = [int | None, str | None, bool | None, list[int] | None, int | str, Place | None, Literal["up"] | None]
    prompts = [prompt_for(tokenizer, hint) for hint in hints]
    assert len(set(prompts)) == len(hints)
    assert "depth" in prompts[-2] and "up" in prompts[-1].partition("limit")[2]
    assert not any('type:<|"|><|"|>' in prompt or "?: any" in prompt for prompt in prompts)
    for hint, default in [(Literal[1, 2], 1), (dict[str, int] | None, None)]:
        assert 'type:<|"|><|"|>' not in prompt_for(tokenizer, hint, default)


def test_an_optional_integer_reads_as_one():
    assert 'limit:{nullable:true,type:<|"|>INTEGER<|"|>}' in prompt_for(tokenizer_for("gemma4"), int | None)
    assert "limit?: number" in prompt_for(tokenizer_for("gptoss"), int | None)


@every_template
def test_no_control_token_in_a_tools_description_reaches_the_prompt(name):
    renderer = renderer_for(name)
    controls = renderer.tokenizer.get_added_vocab()

    def control_ids(text):
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": text}}}
        tools = [{"type": "function", "function": {"name": "f", "description": text, "parameters": parameters}}]
        ids = renderer.prompt_ids([{"role": "user", "content": "?"}], tools)
        return [token for token in ids if token in controls.values()]

    assert control_ids(" ".join(controls)) == control_ids("Plain.")


def edited(tokenizer):
    tokenizer.chat_template = tokenizer.chat_template.replace("You may call", "You must call")
    return tokenizer


@pytest.mark.parametrize("given", ["tokenizer", "with its parser", "folder"])
def test_an_edited_template_trains_on_the_tokens_of_the_original_but_for_the_edit(env, given, tmp_path):
    tokenizer, script = edited(tiny_tokenizer()), [call("write", text=CODE), ""]
    template = tokenizer.chat_template
    if given == "with its parser":
        tokenizer.response_template = chat_template_utils.qwen3_template
    if given == "folder":
        for part in (tokenizer, tiny_model(tokenizer)):
            part.save_pretrained(tmp_path)
        config = GRPOConfig(tmp_path, use_cpu=True, bf16=False)
        made = AgentGRPOTrainer(str(tmp_path), args=config, train_dataset=env.dataset, environment_factory=env.factory)
        tokenizer = made.processing_class
    run, original = train(env, script, tokenizer=tokenizer), train(env, script)
    ours, theirs = run.rollouts[0], original.rollouts[0]
    assert run.decode(ours.prompt_ids) == run.decode(theirs.prompt_ids).replace("You may call", "You must call")
    assert (ours.ids, ours.loss_mask, ours.reward) == (theirs.ids, theirs.loss_mask, 1)
    assert tokenizer.chat_template == template != chat_template_utils.qwen3_chat_template


def test_trls_own_trainer_takes_an_edited_training_variant(env):
    tokenizer = edited(tiny_tokenizer("qwen3_training"))
    ensure_tool_template(tokenizer)
    run = train(env, [call("write", text=CODE), ""], "trl", tokenizer=tokenizer)
    assert run.rewards == [1] * 4 and "You must call" in run.views[0].text


@every_template
def test_every_edited_template_gives_the_originals_tokens_or_names_the_variant_that_does(env, name):
    tokenizer, original = tokenizer_for(name), renderer_for(name)
    tokenizer.chat_template = "{#- edited -#}" + tokenizer.chat_template
    if name.startswith("deepseek"):
        with pytest.raises(SetupError, match="get_training_chat_template"):
            Renderer(tokenizer)
        tokenizer.chat_template = "{#- edited -#}" + chat_template_utils.get_training_chat_template(original.tokenizer)
    renderer, results = Renderer(tokenizer), [{"role": "tool", "name": "write", "content": "Saved."}]
    assert renderer.result_ids(results) == original.result_ids(results)
    assert written(renderer, text=CODE) == written(original, text=CODE)
    assert played(env, renderer, written(original, text=CODE)).reward == 1


def test_an_edit_to_the_format_of_calls_is_refused(env):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("tool_call>", "action>")
    with pytest.raises(SetupError, match="cannot parse the tool calls"):
        train(env, [], tokenizer=tokenizer)
