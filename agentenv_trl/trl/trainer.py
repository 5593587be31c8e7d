"""`AgentGRPOTrainer`, for what an environment cannot do from inside.

This is the only module that uses TRL's private names. Each override calls the method that it extends.
"""

import inspect
import weakref
from collections.abc import Sequence, Sized
from functools import lru_cache
from typing import Any

import trl
from accelerate.utils import gather_object
from trl import GRPOTrainer

from agentenv_trl.core.content import defuse
from agentenv_trl.core.errors import SetupError, logger
from agentenv_trl.env.factory import BoundTool, Rollout, driven
from agentenv_trl.rollout.health import FaultMonitor
from agentenv_trl.trl import metrics
from agentenv_trl.trl.batch import Batch, Messages, ToolRouter
from agentenv_trl.trl.engines import configure_stops, context_length, limited, select_rows, tolerant_parser
from agentenv_trl.trl.prompts import add_observations, share_group_prompts
from agentenv_trl.trl.templates import control_token_defuser, tokenizer_with_tools
from agentenv_trl.trl.turns import Sampled, TurnFormat, sample_turns

PRIVATE_METHODS = {
    "_generate_and_score_completions": "inputs",
    "_generate": "prompts",
    "_generate_single_turn": "prompt_ids images multimodal_fields num_generations has_tool_images",
    "_get_tool_suffix_ids": "tool_messages",
    "_tool_call_loop": "prompts prompt_ids completion_ids completions logprobs sampling_mask images multimodal_fields",
    "_calculate_rewards": "inputs prompts completions completion_ids_list",
}
PRIVATE_ATTRIBUTES = ("_tokenizer", "_metrics", "_sync_tool_dicts", "_async_tool_dicts")


def check_trl() -> None:
    """Refuse a TRL whose private names have moved: training on would give wrong transcripts, not an error."""
    methods = {name: inspect.unwrap(member) for name, member in vars(GRPOTrainer).items() if inspect.isfunction(member)}
    used = {name for method in methods.values() for name in method.__code__.co_names}
    moved = [name for name in PRIVATE_ATTRIBUTES if name not in used]
    for name, expected in PRIVATE_METHODS.items():
        parameters = inspect.signature(methods[name]).parameters.values() if name in methods else ()
        passes_on = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
        # Someone's own wrapper may name the arguments as it likes; TRL's method must not.
        theirs = name in methods and not methods[name].__module__.startswith("trl.")
        if not (theirs or passes_on or [parameter.name for parameter in parameters][1:] == expected.split()):
            moved.append(name)
    if moved:
        raise SetupError(
            f"AgentGRPOTrainer does not support TRL {trl.__version__}, in which GRPOTrainer has changed: "
            f'{", ".join(moved)}. Run `pip install "trl>=1.20,<1.21"`, or use TRL\'s own GRPOTrainer with env.factory.'
        )


class AgentGRPOTrainer(GRPOTrainer):  # type: ignore[misc]
    """`GRPOTrainer`, with the same arguments, that ends turns at `</tool_call>` and episodes when they are over.

    Args:
        stop_at_tool_call: Stop each turn at its first call. Turn this off to allow several calls in a turn.
    """

    off_the_record = False
    """Set it to try out a model that is not the one in training: no traces are written, and no advice is given."""

    def __init__(self, *args: Any, stop_at_tool_call: bool = True, **kwargs: Any) -> None:
        check_trl()
        given = inspect.signature(GRPOTrainer).bind(*args, **kwargs).arguments
        if given.get("rollout_func") is not None or not (given.get("environment_factory") or given.get("tools")):
            raise SetupError("AgentGRPOTrainer needs `environment_factory=env.factory`, and takes no `rollout_func`.")
        given["processing_class"] = tokenizer_with_tools(
            given["model"], given.get("processing_class"), given.get("args")
        )
        super().__init__(**given)
        template = self.chat_template or self.processing_class.chat_template
        self._turn_format = TurnFormat(self._tokenizer, template, self.eos_token_ids, stop_at_tool_call)
        self._defuse = control_token_defuser(self._tokenizer)
        self._cached_suffix = lru_cache(maxsize=4096)(self._render_suffix)
        self._monitor = FaultMonitor()
        self._batch: Batch | None = None
        self._batches = 0
        configure_stops(self, self._turn_format)
        if loop := getattr(self, "async_loop", None):  # TRL would keep a thread for each trainer until exit
            weakref.finalize(self, loop.call_soon_threadsafe, loop.stop).atexit = False
        for factory in (self.environment_factories or {}).values():
            if isinstance(factory, type) and issubclass(factory, Rollout):
                self.reward_funcs: list[Any] = factory._guard_rewards(self.reward_funcs)

    @property
    def _group_size(self) -> int:
        return int(self.num_generations if self.model.training else self.num_generations_eval)

    @property
    def _uses_server(self) -> bool:
        return bool(self.use_vllm and self.vllm_mode == "server")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # After `evaluate()`, accelerate takes the model for prepared and never wraps it, so ranks would train apart.
        unwrapped = self.model_wrapped is self.model and not (self.is_deepspeed_enabled or self.is_fsdp_enabled)
        if self.accelerator.num_processes > 1 and unwrapped and "_is_accelerate_prepared" in vars(self.model):
            del self.model._is_accelerate_prepared
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        prompts = self.args.generation_batch_size // self.num_generations
        if isinstance(self.train_dataset, Sized) and len(self.train_dataset) < prompts:
            raise SetupError(
                f"A step takes {prompts} tasks, and the dataset has {len(self.train_dataset)}, so TRL would train on "
                f"none. Add tasks, lower the batch size, or pass `env.dataset.repeat({prompts})`."
            )
        return super().get_train_dataloader()

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> Any:
        was_driven = driven.set(True)
        try:
            return super()._generate_and_score_completions(inputs)
        finally:
            driven.reset(was_driven)
            self._batch = None
            for environment in self.environments or ():
                if isinstance(environment, Rollout):
                    environment._leave()  # in a notebook, nothing else would end an interrupted step's episodes

    def _generate(self, prompts: list[Messages]) -> Any:
        driven.set(False)
        environments = self.environments or [None] * len(prompts)
        self._batch = batch = Batch(environments, self._turn_format, self.max_completion_length)
        suffixes = batch.prompt_suffixes()
        add_observations(prompts, [self._defuse(suffix or "") for suffix in suffixes])
        if self._uses_server:
            broken = [suffix is None for suffix in suffixes]
            share_group_prompts(prompts, broken, self._group_size, self.accelerator.process_index)
        for index, seat in enumerate(batch.seats):
            if seat.episode is not None and self.tools:
                blocking, awaited = self._sync_tool_dicts[index], self._async_tool_dicts[index]
                others = (name for name, tool in {**blocking, **awaited}.items() if not isinstance(tool, BoundTool))
                seat.other_tools = frozenset(others)
                self._sync_tool_dicts[index] = ToolRouter(batch, seat, blocking)
        with tolerant_parser(self._tokenizer):
            generated = super()._generate(prompts)
        if self.tools:
            return generated
        # Without any tool, TRL has no loop and no mask: the one turn is the reply.
        prompt_ids, completion_ids, _, completions, *rest = generated
        loss_masks = [[1] * len(ids) for ids in completion_ids]
        batch.follow(completions)
        batch.finish(loss_masks)
        return prompt_ids, completion_ids, loss_masks, completions, *rest

    def _generate_single_turn(
        self,
        prompt_ids: list[list[int]],
        images: Any,
        multimodal_fields: Any,
        num_generations: int,
        has_tool_images: bool = False,
    ) -> Sampled:
        if self._batch is None:
            turns = [self._turn_format.begin(prompt, self.max_completion_length) for prompt in prompt_ids]
        else:
            turns = self._batch.begin_turns(prompt_ids)
        # Which of log-probabilities and candidates TRL expects, even if nothing is generated.
        gives = [self.use_vllm, self.use_vllm and self.vllm_generation.return_sampling_mask]
        generate_rows = super()._generate_single_turn

        def generate(wanted: list[int], most_tokens: int) -> Sampled:
            nonlocal num_generations
            # A server samples a group from its first prompt, so the first turn must keep every group whole.
            rows, arguments = select_rows(
                turns, wanted, images, multimodal_fields, self._uses_server and num_generations > 1
            )
            with limited(self, [turns[row] for row in rows], self._turn_format, most_tokens):
                sampled = generate_rows(*arguments, num_generations if len(rows) == len(turns) else 1, has_tool_images)
            num_generations = 1
            gives[:] = [part is not None for part in sampled[1:]]
            place = {row: position for position, row in enumerate(rows)}
            ids, logprobs, candidates = (part and [part[place[row]] for row in wanted] for part in sampled)
            return ids, logprobs, candidates

        sample_turns(turns, self._turn_format, generate, context_length(self), self._largest_over_ranks)
        if self._batch is not None:
            self._batch.take_turns(turns)
        return (
            [list(turn.ids) for turn in turns],
            [turn.logprobs for turn in turns] if gives[0] else None,
            [turn.candidates for turn in turns] if gives[1] else None,
        )

    def _largest_over_ranks(self, number: int) -> int:
        """Where ranks share an engine, each must reach every generation call, even with no prompt of its own."""
        syncs_weights = self._batch is not None and self._batch.first_turn  # which gathers them, if they are sharded
        shared = self._uses_server or (self.use_vllm and (syncs_weights or self.args.vllm_tensor_parallel_size > 1))
        return int(max(gather_object([number]))) if shared else number

    def _get_tool_suffix_ids(self, tool_messages: Messages) -> Any:
        for message in tool_messages:
            message["name"] = defuse(message["name"])  # the model wrote it, and some templates render it
        if not all(isinstance(message["content"], str) for message in tool_messages):
            return super()._get_tool_suffix_ids(tool_messages)
        for message in tool_messages:
            message["content"] = self._defuse(message["content"])
        return self._cached_suffix(tuple((message["name"], message["content"]) for message in tool_messages))

    def _render_suffix(self, results: Sequence[tuple[str, str]]) -> Any:
        return super()._get_tool_suffix_ids([{"role": "tool", "name": name, "content": text} for name, text in results])

    def _tool_call_loop(self, prompts: Any, prompt_ids: Any, completion_ids: Any, completions: Any, *rest: Any) -> Any:
        assert self._batch is not None
        self._batch.follow(completions)
        result = super()._tool_call_loop(prompts, prompt_ids, completion_ids, completions, *rest)
        loss_masks, _, all_ids, logprobs, candidates, *_ = result
        self._batch.finish(loss_masks)
        for index, seat in enumerate(self._batch.seats):
            if seat.left_early:  # TRL has opened a turn that nobody took, which would count as clipped
                length = self._turn_format.length_to_last_end(all_ids[index])
                for column in filter(None, (loss_masks, all_ids, logprobs, candidates)):
                    del column[index][length:]
        return result

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Any:
        summaries = self._score_batch(prompts)
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        # TRL leaves a rollout out of its group only if every reward function does.
        rewards[[index for index, summary in enumerate(summaries) if summary and summary.unscored]] = float("nan")
        return rewards

    def _score_batch(self, prompts: list[Messages]) -> list[metrics.Summary | None]:
        """Wait for this rank's scores, and share them, so that all ranks log the same and stop together."""
        assert self._batch is not None
        batch, mode = self._batch, "train" if self.model.training else "eval"
        outcomes = batch.outcomes()
        mine = [
            seat.source and outcome and metrics.summarize(seat, seat.source, outcome)
            for seat, outcome in zip(batch.seats, outcomes, strict=True)
        ]
        if not self.off_the_record:
            step, first = self.state.global_step, self.accelerator.process_index * len(mine)
            groups = [f"{step}-{self._batches}-{(first + index) // self._group_size}" for index in range(len(mine))]
            batch.record(outcomes, prompts, groups, phase=mode, step=step)
        ranks = gather_object([(mine, batch.waited, sum(seat.out_of_tokens for seat in batch.seats))])
        summaries = [summary for rank in ranks for summary in rank[0]]
        metrics.add_to(self._metrics[mode], list(filter(None, summaries)), [rank[1] for rank in ranks])
        self._monitor.check([summary.health for summary in summaries if summary])
        if self._batches == 0 and not self.off_the_record:
            self._warn_of_budget(sum(rank[2] for rank in ranks), len(summaries))
        self._batches += 1
        return summaries

    def _warn_of_budget(self, out_of_tokens: int, rollouts: int) -> None:
        if 2 * out_of_tokens > rollouts and self.accelerator.is_main_process:
            logger.warning(
                "%d of the first %d rollouts ran out of tokens. max_completion_length=%d is the budget for a whole "
                "episode, tool results included: raise it, turn thinking off with "
                "chat_template_kwargs={'enable_thinking': False}, or give the model a warm start.",
                *(out_of_tokens, rollouts, self.max_completion_length),
            )
