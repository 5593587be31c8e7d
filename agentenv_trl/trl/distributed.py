"""What the ranks of a run need in order to share a model and a batch, and to decide alike."""

from typing import Any, TypeVar

from accelerate.utils import gather_object
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


def on_any_rank(value: T) -> T:
    """Returns the first true value from any rank, or else this rank's own. Every rank must call this."""
    return next(filter(None, gather_object([value])), value)


def own_rows(args: Any, count: int) -> range:
    """The places of this rank's `count` rows in the batch of all ranks."""
    return range(args.process_index * count, (args.process_index + 1) * count)


def prepare_to_train(trainer: Any) -> None:
    """See that the ranks will share their gradients, whatever was done with the model before."""
    args, model = trainer.args, trainer.model
    if args.world_size == 1 or trainer.is_fsdp_enabled:
        return
    if trainer.is_deepspeed_enabled:
        if trainer.deepspeed is None:
            vars(model).pop("_is_accelerate_prepared", None)
        return
    if not any(isinstance(module, DistributedDataParallel) for module in trainer.model_wrapped.modules()):
        # After `evaluate()`, accelerate takes the model for prepared and never wraps it, so ranks would train apart.
        # The autocast that it added stays, since accelerate would take TRL's output layer off along with it.
        vars(model).pop("_is_accelerate_prepared", None)
        trainer.model_wrapped = model
    # A vision tower gets no gradient on a rank that has no image. TRL allows for that only if it is given a processor.
    is_reentrant = (args.gradient_checkpointing_kwargs or {}).get("use_reentrant")
    if model.config.get_text_config() is not model.config and args.ddp_find_unused_parameters is None:
        trainer.accelerator.ddp_handler.find_unused_parameters |= not is_reentrant


def while_evaluating(trainer: Any) -> dict[str, Any]:
    """The attributes that the trainer must have for an evaluation, in place of its own.

    Before training, transformers refuses to evaluate under ZeRO-1 and ZeRO-2. They leave the weights whole, so the
    model itself can stand in for DeepSpeed's engine until then.
    """
    has_no_engine = trainer.is_deepspeed_enabled and trainer.deepspeed is None
    if not (has_no_engine and trainer.accelerator.state.deepspeed_plugin.zero_stage < 3):
        return {}
    return {"deepspeed": trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)}


def is_sharded(trainer: Any) -> bool:
    """Whether each rank holds a part of the weights. All ranks must then call the same modules in the same order."""
    deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    return bool(trainer.is_fsdp_enabled or (deepspeed is not None and deepspeed.zero_stage == 3))
