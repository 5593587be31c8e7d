"""`tools=` and plain TRL classes under our trainer give what they give under TRL's."""

import threading
from types import SimpleNamespace

import pytest
import torch
import transformers
from datasets import Dataset
from PIL import Image

from tests.support.training import call, tiny_tokenizer, train
from tests.support.worlds import probe_env

ROWS = Dataset.from_list([{"prompt": [{"role": "user", "content": "Go."}], "goal": goal} for goal in (3, 4)])


class Plain:
    def reset(self, goal, **row):
        self.goal, self.count = goal, 0
        return f" Reach {goal}."

    def add(self, amount: int) -> int:
        """Add.

        Args:
            amount: How much.
        """
        assert threading.current_thread() is threading.main_thread(), "a signal handler needs this thread"
        self.count += amount
        return self.count

    async def peek(self) -> dict:
        """Look."""
        return {"count": self.count}

    def get_reward(self):
        return float(self.count == self.goal)


def divide(by: int) -> float:
    """Divide one.

    Args:
        by: The divisor.
    """
    return 1 / by


def length(completions, **columns):
    return [float(len(completion)) for completion in completions]


@pytest.mark.usefixtures("each_path")
@pytest.mark.parametrize(
    ("factory", "turns"), [(Plain, [call("add", amount=3), call("peek"), call("add")]), (None, [])]
)
def test_results_rewards_and_tokens_are_trls(factory, turns):
    env, script = SimpleNamespace(dataset=ROWS, factory=factory), [*turns, call("divide", by=0), call("divide", by=2)]
    options = {"trainer_kwargs": {"tools": [divide], "reward_funcs": length}}
    ours, theirs = (train(env, script, trainer, **options) for trainer in ("ours", "trl"))
    for name in ("prompt", "completion", "prompt_ids", "ids", "reward"):
        assert [getattr(each, name) for each in ours.rollouts] == [getattr(each, name) for each in theirs.rollouts]
    for name in ("tools/call_frequency", "tools/failure_frequency", "completions/clipped_ratio"):
        assert ours.log[name] == theirs.log[name]


@pytest.mark.usefixtures("each_path")
def test_a_subclass_of_the_factory_can_wrap_a_tool():
    with probe_env() as env:

        class Loud(env.factory):
            async def echo(self, text: str) -> str:
                """Say it back.

                Args:
                    text: What to say.
                """
                return (await super().echo(text=text)).upper()

        run = train(env, [call("echo", text="hi")], trainer_kwargs={"environment_factory": Loud})
    assert (run.rollouts[0].results, run.rewards) == (["HI"], pytest.approx([0.1] * 4))


@pytest.mark.usefixtures("each_path")
def test_the_model_sees_the_datasets_own_prompt():
    system = {"role": "system", "content": "Be brief."}
    with probe_env() as env:
        rows = env.dataset.map(lambda row: {"prompt": [system, *row["prompt"]]})
        run = train(env, [], trainer_kwargs={"train_dataset": rows})
    assert (run.rollouts[0].prompt[0], "Be brief." in run.views[0].text) == (system, True)


def vision_model():
    tokenizer = tiny_tokenizer("qwen3_vl")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]})
    pixels = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor = transformers.LlavaProcessor(
        pixels, tokenizer, 4, "default", tokenizer.chat_template, "<|image_pad|>", num_additional_image_tokens=1
    )
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **small),
        text_config=transformers.Qwen3Config(vocab_size=len(tokenizer), num_key_value_heads=1, **small),
        image_token_index=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
    )
    torch.manual_seed(0)
    return {"model": transformers.LlavaForConditionalGeneration(config), "tokenizer": processor}


def camera() -> list:
    """Take a picture."""
    return [{"type": "image", "image": Image.new("RGB", (8, 8), "red")}, {"type": "text", "text": "Here."}]


def test_a_vision_model_uses_the_cache_for_text_and_lockstep_for_images(caplog):
    with probe_env() as env:
        train(env, None, max_completion_length=4, **vision_model())
        assert "lockstep" not in caplog.text
        rows = env.dataset.map(lambda row: {"image": Image.new("RGB", (8, 8))})
        run = train(env, None, max_completion_length=4, trainer_kwargs={"train_dataset": rows}, **vision_model())
    assert "the prompts hold images" in caplog.text
    assert len(run.batches[0]["pixel_values"]) == 4


def test_what_an_image_processor_keeps_for_itself_does_not_reach_the_model():
    tokenizer = tiny_tokenizer("qwen3_vl")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|image_pad|>", "<|vision_end|>", "<soft>"]})
    tokenizer.boi_token, tokenizer.eoi_token, tokenizer.image_token = "<|image_pad|>", "<|vision_end|>", "<soft>"
    tokenizer.boi_token_id, tokenizer.image_token_id = tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<soft>"])
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})  # It also returns `num_crops`.
    processor = transformers.Gemma3Processor(pixels, tokenizer, tokenizer.chat_template, image_seq_length=4)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config={"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 16, **small},
        vision_config={"image_size": 8, "patch_size": 4, **small},
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    model = {"tokenizer": processor, "model": transformers.Gemma3ForConditionalGeneration(config)}
    with probe_env() as env:
        rows = env.dataset.map(lambda row: {"image": Image.new("RGB", (8, 8))})
        run = train(env, None, max_completion_length=4, trainer_kwargs={"train_dataset": rows}, **model)
    assert len(run.batches[0]["pixel_values"]) == 4


def test_text_that_no_tokenizer_takes_does_not_stop_training():
    def echo(text: str) -> str:
        """Say it back.

        Args:
            text: Anything.
        """
        return text

    env, options = SimpleNamespace(dataset=ROWS, factory=None), {"tools": [echo], "reward_funcs": length}
    run = train(
        env, ['<tool_call>\n{"name": "echo", "arguments": {"text": "\\ud83d"}}\n</tool_call>'], trainer_kwargs=options
    )
    assert run.rollouts[0].results == ["?"]


def test_a_picture_from_a_plain_tool_reaches_the_model_as_under_trl():
    env, options = SimpleNamespace(dataset=ROWS, factory=None), {"tools": [camera], "reward_funcs": length}
    ours, theirs = (
        train(env, [call("camera")], each, trainer_kwargs=options, **vision_model()) for each in ("ours", "trl")
    )
    assert [rollout.ids for rollout in ours.rollouts] == [rollout.ids for rollout in theirs.rollouts]
    assert ours.batches[0]["pixel_values"].equal(theirs.batches[0]["pixel_values"])
