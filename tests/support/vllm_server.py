"""TRL's real vLLM server mode, down to a scripted client: a real server needs a GPU for its weight sync."""

from trl.generation.vllm_generation import VLLMGeneration

from agentenv_trl.trl.adapter import VLLMServer
from agentenv_trl.trl.generation import configure_stops
from tests.support.training import View, next_turn, spell


class ScriptedClient:
    """Stops as vLLM does. A token's log-probability is minus its id, so alignment can be checked."""

    def __init__(self, tokenizer, script):
        self.tokenizer, self.script, self.requests = tokenizer, script, []

    def get_server_info(self):
        return {"model_config": {"max_model_len": 4096}}

    def generate(self, prompts, generation_kwargs, n=1, max_tokens=None, **options):
        max_tokens = generation_kwargs.get("max_tokens", max_tokens)
        self.requests.append({"prompts": len(prompts), "n": n, "max_tokens": max_tokens, **generation_kwargs})
        completions = []
        for row, ids in enumerate(prompts):
            text = spell(next_turn(self.script, View(self.tokenizer.decode(ids), row)), self.tokenizer.chat_template)
            before, stop, _ = text.partition(generation_kwargs["stop"][0])
            completions += [self.tokenizer.encode(before + (stop or self.tokenizer.eos_token))[:max_tokens]] * n
        return {
            "prompt_ids": prompts,
            "completion_ids": completions,
            "logprobs": [[[-float(token)] for token in ids] for ids in completions],
            "sampling_mask": [[[token, 0] for token in ids] for ids in completions],
        }


def use_scripted_server(trainer, script, sampler="trl", **generation_kwargs):
    engine = object.__new__(VLLMGeneration)
    unused = dict.fromkeys(["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logprobs"])
    vars(engine).update(
        unused,
        accelerator=trainer.accelerator,
        mode="server",
        max_completion_length=trainer.max_completion_length,
        structured_outputs_regex=None,
        generation_kwargs=generation_kwargs,
        return_sampling_mask=True,
        sync_weights=lambda: None,
        vllm_client=ScriptedClient(trainer.processing_class, script),
    )
    vars(trainer).update(
        sampler=sampler, use_vllm=True, vllm_mode="server", vllm_generation=engine, _last_loaded_step=-1
    )
    configure_stops(trainer, trainer._renderer)
    if sampler == "auto":
        trainer._samplers._server, trainer._why_no_sampler_fits = VLLMServer(engine.vllm_client), None
    return engine.vllm_client
