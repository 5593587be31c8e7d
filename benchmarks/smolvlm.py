"""SmolVLM-256M-Instruct takes a training step on pictures from a tool. Its turns are scripted, since it knows no tools.

Each rollout's log-probabilities are computed in the batch and then alone. They agree only if it got its own pictures.
"""

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from agentenv_trl import AgentEnv, tool
from benchmarks.figures import report
from tests.support.training import call, make_trainer
from tests.support.vision import TASKS, Darkroom, grey

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
SHADES = [[10, 250], [], [130], [70]]


class Wide(Darkroom):
    @tool
    def develop(self, shade: int):
        """Make a grey picture."""
        return grey(shade, (64, 32))


def script(view):
    shades = SHADES[view.row]
    return call("develop", shade=shades[view.turn]) if view.turn < len(shades) else "It is grey."


def logprobs_alone(model, processor, rollout, shades):
    ids = torch.tensor([rollout.prompt_ids + rollout.ids])
    pixels = (
        processor.image_processor([[grey(shade, (64, 32)) for shade in shades]], return_tensors="pt") if shades else {}
    )
    with torch.no_grad():
        logits = model(ids, **pixels).logits[0, -len(rollout.ids) - 1 : -1]
    return logits.log_softmax(-1).gather(-1, torch.tensor(rollout.ids)[:, None])[:, 0]


def main():
    processor = AutoProcessor.from_pretrained(NAME, size={"longest_edge": 1024})
    model, untrained = (AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32) for _ in range(2))
    model.model.vision_model.requires_grad_(False)
    with AgentEnv.local(Wide, TASKS) as env:
        # With two iterations, TRL keeps the log-probabilities of the weights before the step.
        trainer = make_trainer(env, script, model=model, tokenizer=processor, path="eager", num_iterations=2)
        trainer.train()
    (batch,), rollouts = trainer.run.batches, trainer.run.rollouts

    def gap(row, shades):
        ours = batch["old_per_token_logps"][row, : len(rollouts[row].ids)]
        return float((ours - logprobs_alone(untrained, processor, rollouts[row], shades)).abs().max())

    own, swapped = max(gap(row, shades) for row, shades in enumerate(SHADES)), gap(2, SHADES[3])
    is_image = batch["completion_ids"] == model.config.image_token_id
    with_loss, norm = int(batch["tool_mask"][is_image].sum()), trainer.run.log["grad_norm"]
    return all(
        [
            report(
                "gap to each rollout alone",
                f"{own:.1g}, and {swapped:.1g} with another's picture",
                "< 0.01",
                own < 0.01,
            ),
            report("image tokens with loss", f"{with_loss} of {int(is_image.sum())}", "0", not with_loss),
            report("norm of the gradient", f"{norm:.3g}", "> 0", norm > 0),
        ]
    )


if __name__ == "__main__":
    raise SystemExit(not main())
