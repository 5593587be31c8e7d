"""Tiny vision models of the kinds whose processors differ, and a world with pictures."""

import torch
import transformers
from PIL import Image

from agentenv_trl import Task, World, tool
from tests.support.training import tiny_tokenizer


def llava():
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


def gemma():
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
    return {"tokenizer": processor, "model": transformers.Gemma3ForConditionalGeneration(config)}


def smolvlm():
    """Its processor pads each row's images to one number, and its chat template knows no tools."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content[0].text }}{% endfor %}"
    pixels = transformers.Idefics3ImageProcessorPil(do_image_splitting=False, max_image_size={"longest_edge": 8})
    processor = transformers.Idefics3Processor(pixels, tokenizer, 4, tokenizer.chat_template)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), "num_key_value_heads": 1, **small},
        vision_config={"image_size": 8, "patch_size": 4, **small},
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=1,
    )
    torch.manual_seed(0)
    return {"model": transformers.Idefics3ForConditionalGeneration(config), "tokenizer": processor}


class _WithoutVideo(transformers.Qwen3VLProcessor):
    """A video processor would need torchvision."""

    def check_argument_for_proper_class(self, *arguments):
        pass


def qwen():
    """Its images have as many tokens as their size calls for, and their positions follow their shape."""
    tokenizer = tiny_tokenizer("qwen3_vl")
    tokens = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    tokens |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    tokenizer.add_special_tokens({"additional_special_tokens": list(tokens.values())})
    pixels = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    small = {"hidden_size": 16, "intermediate_size": 16}
    text = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "num_heads": 1, "patch_size": 4, "out_hidden_size": 16, "num_position_embeddings": 16}
    config = transformers.Qwen3VLConfig(
        text_config={"vocab_size": len(tokenizer), "rope_parameters": rope, **text, **small},
        vision_config={"deepstack_visual_indexes": [0], **vision, **small},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()},
    )
    torch.manual_seed(0)
    processor = _WithoutVideo(pixels, tokenizer, None, tokenizer.chat_template)
    return {"model": transformers.Qwen3VLForConditionalGeneration(config), "tokenizer": processor}


def grey(shade, size=(16, 16)):
    return Image.new("RGB", size, (shade,) * 3)


class Darkroom(World):
    @tool
    def develop(self, shade: int):
        """Make a grey picture."""
        return ["Here it is <|image_pad|><image>:", grey(shade)]

    def score(self, reply):
        return len(self.calls) / 2

    def expert(self, rng):
        yield "develop", {"shade": 10}
        yield "Done."


TASKS = [Task(id=str(number), prompt="Develop.") for number in range(4)]
