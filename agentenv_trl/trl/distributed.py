"""What the ranks of a run need in order to share a model and a batch, and to decide alike."""

import _thread
import copy
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.nn.parallel import DistributedDataParallel
from transformers.integrations.deepspeed import deepspeed_init

from agentenv_trl.core.shutdown import HeldSignals
from agentenv_trl.runs.trace_writer import new_id

T = TypeVar("T")
_RELAY_SECONDS = 0.25


def on_any_rank(value: T) -> T:
    """Returns the first true value from any rank, or else this rank's own. Every rank must call this."""
    return next(filter(None, gather_object([value])), value)


@contextmanager
def relaying(signals: HeldSignals) -> Iterator[None]:
    """While this is open, a signal that reaches one rank reaches all, even those that are far from a collective call.

    A spot machine's notice comes to its own ranks alone, and they cannot wait for the others' rollouts.
    """
    if not (torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1):
        yield
        return
    store, done = torch.distributed.group.WORLD.get_group_store(), threading.Event()
    key = f"agentenv_trl/signal/{on_any_rank(new_id())}"

    def relay() -> None:
        with suppress(RuntimeError):  # The store ends with its launcher.
            while not (done.wait(_RELAY_SECONDS) or signals.error or store.check([key])):
                pass
            if signals.number:
                store.set(key, str(signals.number))
            elif not (done.is_set() or signals.error):  # A rank that knows would take it for a second Ctrl-C.
                _thread.interrupt_main(signal.Signals(int(store.get(key))))

    thread = threading.Thread(target=relay, name="agentenv-relay", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(10 * _RELAY_SECONDS)


def own_rows(args: Any, count: int) -> range:
    """The places of this rank's `count` rows in the batch of all ranks."""
    return range(args.process_index * count, (args.process_index + 1) * count)


def prepare_to_train(trainer: Any) -> None:
    """See that the ranks will share their gradients, whatever was done with the model before."""
    args, model = trainer.args, trainer.model
    if trainer.is_deepspeed_enabled:
        if trainer.optimizer is None:  # An engine that only evaluated has no optimizer, so training needs a new one.
            trainer.accelerator.free_memory()
            trainer.deepspeed, trainer.model_wrapped = None, model
            vars(model).pop("_is_accelerate_prepared", None)
        return
    if args.world_size == 1 or trainer.is_fsdp_enabled:
        return
    if not any(isinstance(module, DistributedDataParallel) for module in trainer.model_wrapped.modules()):
        # After `evaluate()`, accelerate takes the model for prepared and never wraps it, so ranks would train apart.
        # The autocast that it added stays, since accelerate would take TRL's output layer off along with it.
        vars(model).pop("_is_accelerate_prepared", None)
        trainer.model_wrapped = model
    # A vision tower gets no gradient on a rank that has no image. TRL allows for that only if it is given a processor.
    is_reentrant = (args.gradient_checkpointing_kwargs or {}).get("use_reentrant")
    of_text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    trains_a_tower = any(weight.requires_grad and weight not in of_text for weight in model.parameters())
    if trains_a_tower and args.ddp_find_unused_parameters is None:
        trainer.accelerator.ddp_handler.find_unused_parameters |= not is_reentrant


def while_evaluating(trainer: Any) -> dict[str, Any]:
    """Do for a sharded model what transformers leaves until training. Returns attributes for the evaluation alone."""
    accelerator, model = trainer.accelerator, trainer.model
    if accelerator.is_fsdp2 and not isinstance(model, FSDPModule) and not trainer.args.torch_compile:
        trainer.model = trainer.model_wrapped = accelerator.prepare(model)
        register_fsdp_forward_method(trainer.model, "generate")  # An adapter's `generate` never calls its `forward`.
    if not trainer.is_deepspeed_enabled or trainer.deepspeed is not None:
        return {}
    plugin = accelerator.state.deepspeed_plugin
    if plugin.zero_stage < 3:
        # transformers refuses to start an engine for these stages. The weights are whole, so the model can stand in.
        return {"deepspeed": accelerator.prepare_model(model, evaluation_mode=True)}
    for_training = copy.deepcopy(plugin.deepspeed_config)
    deepspeed_init(trainer, num_training_steps=0, inference=True)  # This drops the optimizer, and schedules no steps.
    trainer.deepspeed = trainer.model_wrapped = accelerator.prepare(model)
    plugin.deepspeed_config.update(for_training)
    return {}


def generates_together(trainer: Any) -> bool:
    """Whether a turn of TRL's own generation is a collective call."""
    shares_vllm = trainer.use_vllm and (trainer.vllm_mode == "server" or trainer.args.vllm_tensor_parallel_size > 1)
    return bool(shares_vllm or is_sharded(trainer))


def is_sharded(trainer: Any) -> bool:
    """Whether each rank holds a part of the weights. All ranks must then call the same modules in the same order."""
    deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    return bool(trainer.is_fsdp_enabled or (deepspeed is not None and deepspeed.zero_stage == 3))
