"""Has TRL's own trainer learn from the very rollouts that ours played, so that their gradients can be compared."""

import copy
import random

import torch
from transformers import TrainerCallback

from agentenv_trl import AgentEnv, Task, World, WorldError, tool
from tests.support.training import call, make_trainer


class Dice(World):
    """Earns what the model asks for."""

    reward = 0.0

    @tool
    async def earn(self, amount: float, note: str) -> str:
        """Earn."""
        if amount < 0:
            raise WorldError("unscored")
        self.reward = amount
        return note[::-1]

    async def score(self, reply):
        return self.reward


def dice_env(seed=0, equal=0.4, **fields):
    rng = random.Random(seed)
    prompts = [f"{'Equal' if rng.random() < equal else 'Varied'} {'so ' * rng.randrange(9)}{n}." for n in range(32)]
    tasks = [Task(id=str(n), prompt=prompt, **fields) for n, prompt in enumerate(prompts)]
    return AgentEnv.local(Dice, tasks, max_fault_rate=None)


def dice_script(view):
    """Up to three calls, of which some crash. Rollouts often begin alike, and some are the same throughout."""
    rng = random.Random(f"{view.row} {view.text}")
    if view.turn and (view.turn == 3 or rng.random() < 0.4):
        return "Bye."
    amount = -1 if rng.random() < 0.1 else 0.7 if "Equal" in view.text else rng.choice([0.1, 0.3, 0.9])
    return call("earn", amount=amount, note="ab" * rng.randrange(3))


class Gradients(TrainerCallback):
    """Given another run's `weights` after each step, it takes them over, so that rounding errors do not add up."""

    def __init__(self, weights=None):
        self.steps, self.weights, self.followed = [], [], weights

    def on_pre_optimizer_step(self, args, state, control, model, **parts):
        self.steps.append({name: each.grad.clone() for name, each in model.named_parameters() if each.requires_grad})
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)  # Clipping earlier would hide a wrong scale.

    def on_step_end(self, args, state, control, model, **parts):
        if self.followed:
            model.load_state_dict(self.followed[len(self.weights)])
        self.weights.append(copy.deepcopy(model.state_dict()))


def record(trainer):
    """Returns a list that gets what each batch generated, and its rewards."""
    batches, generate, calculate = [], trainer._generate, trainer._calculate_rewards

    def generating(prompts):
        batches.append({"generated": copy.deepcopy(generated := generate(prompts))})
        return generated

    def calculating(*arguments):
        batches[-1]["rewards"] = (rewards := calculate(*arguments)).cpu().clone()
        torch.manual_seed(len(batches))  # TRL now shuffles the rows, which decides what shares a micro-batch.
        return rewards

    trainer._generate, trainer._calculate_rewards = generating, calculating
    return batches


def replay(trainer, batches):
    """TRL's advantage for equal rewards is rounding noise. That alone is taken out."""
    waiting, score = list(enumerate(batches, 1)), trainer._generate_and_score_completions

    def calculating(*arguments):
        torch.manual_seed(waiting[0][0])
        return waiting[0][1]["rewards"].to(trainer.accelerator.device, copy=True)

    def scoring(inputs):
        batch, size = score(inputs), trainer.num_generations
        groups = waiting.pop(0)[1]["rewards"].view(-1, size, len(trainer.reward_funcs))
        if trainer.multi_objective_aggregation == "sum_then_normalize":
            groups = groups.sum(dim=2, keepdim=True)
        is_equal = torch.tensor(
            [len({tuple(row.tolist()) for row in group if not row.isnan().any()}) < 2 for group in groups]
        )
        mine = is_equal.repeat_interleave(size).chunk(trainer.accelerator.num_processes)[trainer.args.process_index]
        mine = mine.to(trainer.accelerator.device)
        assert (batch["advantages"][mine].abs() < 2e-3).all()
        batch["advantages"][mine] = 0
        return batch

    trainer._generate = lambda prompts: copy.deepcopy(waiting[0][1]["generated"])
    trainer._calculate_rewards, trainer._generate_and_score_completions = calculating, scoring


def gradients_of(trainer, weights=None):
    trainer.add_callback(gradients := Gradients(weights))
    trainer.train()
    return gradients


def train_both(env, model, script=dice_script, reference="trl", trainer_kwargs=None, ours=None, **config):
    """Our trainer, and the worst relative error of any parameter's gradient in any step.

    The reference is TRL's trainer, or for rollouts that it cannot learn from, "ours" with the fast step turned off.
    """
    config = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "num_generations": 4, "steps": 2} | config
    trainers = []
    for kind, switch in (("ours", ours or {}), (reference, {"fast_learning": False} if reference == "ours" else {})):
        torch.manual_seed(0)
        keywords = copy.deepcopy(trainer_kwargs or {}) | switch
        trainers.append(make_trainer(env, script, kind, model=copy.deepcopy(model), trainer_kwargs=keywords, **config))
    ours, theirs = trainers
    batches = record(ours)
    found = gradients_of(ours)
    replay(theirs, batches) if reference == "trl" else record(theirs)
    ours.gradients = found.steps
    ours.reference_gradients = gradients_of(theirs, found.weights).steps
    errors = [
        float((step[name] - gradient).norm() / gradient.norm().clamp(min=1e-12))
        for step, expected in zip(found.steps, ours.reference_gradients, strict=True)
        for name, gradient in expected.items()
    ]
    return ours, torch.tensor(errors).max().item()
