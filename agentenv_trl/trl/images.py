"""Gives each rollout its own images when TRL computes log-probabilities.

TRL puts the images from a batch's tools into one list, which SmolVLM's processor takes for those of one rollout. So
the images stay with their rows here, and become tensors only for the rows of one forward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from agentenv_trl.chat.messages import images_in
from agentenv_trl.chat.vision import Vision
from agentenv_trl.rollout.loop import Trajectory

TRLS_INPUTS = (
    *("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_sizes", "image_position_ids", "spatial_shapes"),
    *("token_type_ids", "mm_token_type_ids", "num_images", "num_tiles"),
)


class RowImages(NamedTuple):
    prompt: list[Any]
    all: list[Any]
    """In the order of their tokens. A segment that reads the history again shows its images again."""

    @classmethod
    def of(cls, trajectory: Trajectory) -> "RowImages":
        first, *later = trajectory.segments
        kept = [first, *(segment for segment in later if segment.completion.ids)]
        return cls(images_in(trajectory.prompt), [image for segment in kept for image in segment.images])


def seeing(score: Callable[..., Any], vision: Vision, images: Sequence[Sequence[Any]]) -> Callable[..., Any]:
    """`score`, for one forward pass whose rows hold these images in this order."""

    def score_with_images(input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = vision.inputs_on_device(input_ids, images)
        if inputs:  # TRL slices the tensors by these counts, and all rows are in one slice.
            rest = [0] * (len(input_ids) - 1)
            inputs["num_images"] = [sum(map(len, images)), *rest]
            inputs["num_tiles"] = [len(inputs["pixel_values"]), *rest]
        return score(input_ids, *args, **kwargs, **{name: inputs[name] for name in TRLS_INPUTS if name in inputs})

    return score_with_images
