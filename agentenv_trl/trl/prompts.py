"""The prompts of a batch, once its worlds have shown their opening views."""

from collections.abc import Sequence

from accelerate.utils import gather_object

from agentenv_trl.core.errors import SetupError
from agentenv_trl.trl.batch import Messages


def add_observations(prompts: list[Messages], suffixes: Sequence[str]) -> None:
    """Change the list in place, so that reward functions and logs see what the model saw, but not the rows in it."""
    for index, suffix in enumerate(suffixes):
        if suffix:
            *earlier, last = prompts[index]
            added = suffix if isinstance(last["content"], str) else [{"type": "text", "text": suffix}]
            prompts[index] = [*earlier, {**last, "content": last["content"] + added}]


def share_group_prompts(prompts: list[Messages], broken: Sequence[bool], group_size: int, rank: int) -> None:
    """A vLLM server samples a whole group from its first prompt, so the prompts of a group must be the same.

    A rollout whose world failed to open takes the prompt of its group.
    """
    everyone = gather_object([None if failed else prompt for prompt, failed in zip(prompts, broken, strict=True)])
    groups = [list(filter(None, everyone[at : at + group_size])) for at in range(0, len(everyone), group_size)]
    for group in groups:
        if other := next((prompt for prompt in group if prompt != group[0]), None):
            raise SetupError(
                "Rollouts of one task got different prompts, but a vLLM server samples a group from its first alone. "
                "Make the world's opening view depend only on the task (use `self.rng`; a server must honour `seed`), "
                f"or use vllm_mode='colocate'.\nOne ends: {group[0][-1]['content'][-200:]!r}\n"
                f"Another ends: {other[-1]['content'][-200:]!r}"
            )
    for index, failed in enumerate(broken):
        if failed and (group := groups[(rank * len(prompts) + index) // group_size]):
            prompts[index] = group[0]
