"""Has accelerate take each rank's CPU for a card, so that the real FSDP and the real DeepSpeed run over gloo.

With `use_cpu`, accelerate quietly ignores `fsdp` and `deepspeed`, and runs plain DDP.
"""

import os

from accelerate import DistributedType, PartialState


def take_cpus_for_cards():
    """Call this first in a rank's own process, and leave `use_cpu` off."""
    os.environ.update(ACCELERATE_TORCH_DEVICE="cpu", DS_ACCELERATOR="cpu")
    PartialState._prepare_backend = lambda *args: ("gloo", DistributedType.MULTI_GPU)


def zero(stage):
    """The settings of a trainer under DeepSpeed's ZeRO. Once they have been used, FSDP is refused in that process."""
    import deepspeed

    # DeepSpeed would spend half a minute compiling this, for what gloo does as well.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    # By default, ZeRO-3 would keep such small weights whole.
    return {
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
        **dict.fromkeys(sizes, "auto"),
    }
