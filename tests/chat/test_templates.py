"""Every chat template that TRL ships either plays a well-formed game, or is refused at once with the cause."""

import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, chat_template_utils

from agentenv_trl import AgentEnv, AgentGRPOTrainer, SetupError, Task, World, ensure_tool_template, expert_dataset, tool
from agentenv_trl.chat.renderer import Renderer
from agentenv_trl.chat.tokens import Tokens
from agentenv_trl.rollout.loop import play
from agentenv_trl.rollout.model_policy import ModelPolicy
from agentenv_trl.sampling.lockstep import LockstepSampler
from tests.support.training import train

pytestmark = pytest.mark.slow

SUFFIX = "_chat_template"
NAMES = [
    name.removesuffix(SUFFIX)
    for name, text in vars(chat_template_utils).items()
    if name.endswith(SUFFIX) and isinstance(text, str) and "training" not in name
]
UNPARSED = ("deepseekv4", "diffusion_gemma", "inkling", "mistral_large", "mistral_medium", "muse", "olmo3_instruct")
CONTROLS = r"<[|\uff5c][^\s<>'\"{}]+?>|<\w+\|>|</?(?:think|tool_call|tool_response|assistant)>|<(?:start|end)_of_\w+>"


def tokenizer_for(name):
    """Bytes, and the template's own control tokens."""
    template = getattr(chat_template_utils, name + SUFFIX)
    raw = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=raw, eos_token="<EOS>", bos_token="<BOS>", pad_token="<PAD>")
    tokenizer.add_tokens(sorted(set(re.findall(CONTROLS, template))))
    tokenizer.chat_template = template
    return tokenizer


class Errand(World):
    @tool
    def fetch(self, item: str, count: int) -> str:
        """Fetch things.

        Args:
            item: What.
            count: How many.
        """
        return f"{count} {item}"

    def score(self, reply):
        return float([call.result for call in self.calls] == ["2 eggs", "1 12"] and self.replies == ["Here.", "Bye."])

    def expert(self, rng):
        yield "fetch", {"item": "eggs", "count": 2}
        yield "Here."
        yield "fetch", {"item": "12", "count": 1}
        yield "Bye."


@pytest.fixture(scope="module")
def env():
    with AgentEnv.local(Errand, [Task(id="t", prompt="Eggs.", turns=["More."])], offer_end_turn=False) as env:
        yield env


def trained_turns(rows):
    turns = []
    for labels in rows["labels"]:
        for before, label in zip([-100, *labels], labels, strict=False):
            turns += [[]] * (before < 0 <= label)
            if label >= 0:
                turns[-1] = [*turns[-1], label]
    return turns


@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith(UNPARSED)])
def test_a_model_that_repeats_its_warm_start_wins_with_the_same_tokens(env, name):
    tokenizer = tokenizer_for(name)
    rows, renderer = expert_dataset(env, tokenizer), Renderer(tokenizer)
    turns = trained_turns(rows)
    assert [turn[-1] in renderer.turns.end_ids for turn in turns] == [True] * 4
    prompts, suite = [], env.suites[0]
    sampler = LockstepSampler(
        lambda batch: [prompts.append(batch[0].prompt) or Tokens.sampled(turns[len(prompts) - 1])]
    )
    game = sampler.run(play(suite.start(suite.task("t")), ModelPolicy(renderer, sampler, 10_000, 0)))
    assert (game.outcome.reward, game.outcome.ending) == (1, "reply")
    assert [segment.ids for segment in game.segments] == list(rows["input_ids"])
    # Our parser is given only the end of each prompt.
    tools = suite.toolset(suite.task("t")).schemas
    from_whole_prompts = [
        chat_template_utils.parse_response(tokenizer, *pair, tools) for pair in zip(turns, prompts, strict=True)
    ]
    assert [message for message in game.completion if message["role"] == "assistant"] == from_whole_prompts
    assert all(len(renderer._prefix_to_parse(prompt)) <= 64 for prompt in prompts)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith(UNPARSED)])
def test_a_template_that_cannot_be_parsed_is_refused_before_the_model_loads(env, name, tmp_path):
    config = GRPOConfig(tmp_path, use_cpu=True, bf16=False, use_vllm=True)
    with pytest.raises(SetupError, match="cannot parse the tool calls"):
        AgentGRPOTrainer(
            "no/such-model", args=config, processing_class=tokenizer_for(name), environment_factory=env.factory
        )


def test_a_turn_whose_opening_is_far_back_is_parsed_from_its_whole_prompt():
    renderer = Renderer(tokenizer_for("qwen3"))
    prompt = renderer.prompt_ids([{"role": "user", "content": "?"}], []) + renderer.encode("<think>" + "Hm. " * 50)
    assert renderer.parse(renderer.encode("</think>Yes.<|im_end|>"), prompt, [])["content"] == "Yes."


def test_a_world_with_no_tools_needs_no_parser():
    class Answer(World):
        def score(self, reply):
            return float(reply == "42")

    with AgentEnv.local(Answer, [Task(id="t", prompt="?")]) as env:
        assert train(env, ["42"], tokenizer=tokenizer_for("olmo3_instruct"), rollouts=2).rewards == [1, 1]


@pytest.mark.parametrize("name", ["gemma3", "llama3", "mistral", "lfm2", "smollm2"])
def test_the_replacement_template_keeps_the_first_token(name):
    tokenizer, question = tokenizer_for(name), [{"role": "user", "content": "?"}]
    had_bos = tokenizer.apply_chat_template(question, tokenize=False).lstrip().startswith("<BOS>")
    assert ensure_tool_template(tokenizer)
    assert tokenizer.apply_chat_template(question, tokenize=False).count("<BOS>") == had_bos == (name != "smollm2")


def test_a_base_model_keeps_the_first_token_that_its_tokenizer_adds():
    tokenizer = tokenizer_for("llama3")
    tokenizer.chat_template = None
    special = [("<BOS>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<BOS> $A", special_tokens=special)
    ids = Renderer(tokenizer).prompt_ids([{"role": "user", "content": "?"}], [])
    assert (ids[0], ids.count(tokenizer.bos_token_id)) == (tokenizer.bos_token_id, 1)


def test_glm_is_taught_to_stop_on_the_token_that_opens_the_next_message(env):
    tokenizer = tokenizer_for("glm4_7")
    turns = [tokenizer.decode(turn) for turn in trained_turns(expert_dataset(env, tokenizer))]
    assert turns[0].startswith("</think><tool_call>") and turns[0].endswith("</tool_call><|observation|>")
    assert turns[1] == "</think>Here.<|user|>"


def test_a_turn_cut_at_its_call_is_closed_as_the_template_closes_it():
    renderer = Renderer(tokenizer_for("nemotron_3_nano"))
    turn = Tokens.sampled(renderer.encode("<tool_call>\n<function=f>\n</function>\n</tool_call>"))
    renderer.turns.settle(turn, 100, thinking=False)
    assert (renderer.turns.decode(turn.ids[-3:]), turn.loss_mask[-3:]) == ("</tool_call>\n<|im_end|>", [1, 0, 0])
