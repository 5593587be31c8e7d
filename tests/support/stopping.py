"""Training that a real signal stops at a chosen point. The model really samples, so random numbers count."""

import os
import threading

import torch
from transformers import TrainerCallback

from agentenv_trl import AgentEnv, Task, World
from tests.support.training import make_trainer

STEPS = 5


class Coin(World):
    """About half of all groups have equal rewards, so adaptive sampling has something to record."""

    def __init__(self, on_score):
        self.on_score = on_score

    def score(self, reply):
        self.on_score()
        return len(reply or "") % 2


class Training:
    """Two steps make an epoch, and a step has two micro-batches. Set `on_score` to do something in mid-rollout."""

    def __init__(self, folder, keywords=None, ranks=1, **config):
        self.on_score, self.ended, self._once = lambda: None, threading.Event(), threading.Lock()
        tasks = [Task(id=str(number), prompt=f"Toss {number}.") for number in range(4 * ranks)]
        world_kwargs = {"on_score": lambda: self.on_score()}
        self.env = AgentEnv.local(Coin, tasks, world_kwargs=world_kwargs, score_timeout=None)
        settings = {"output_dir": str(folder), "steps": STEPS, "rollouts": 2, "gradient_accumulation_steps": 2}
        settings |= {"max_completion_length": 3, "learning_rate": 0.01, "shuffle_dataset": True, "seed": 1}
        keywords = {"adaptive_sampling": True} | (keywords or {})
        self.trainer = make_trainer(self.env, None, trainer_kwargs=keywords, **settings | config)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.ended.set()
        self.env.close()

    def at(self, event, step, action):
        """Call `action` once, at the first such event of a callback's after `step` steps. A "rollout" then hangs."""

        def act(*args, **parts):
            if self.trainer.state.global_step == step and self._once.acquire(blocking=False):
                action()
                if event == "rollout":
                    self.ended.wait()

        if event == "rollout":
            self.on_score = act
        else:
            self.trainer.add_callback(type("Acting", (TrainerCallback,), {event: act})())

    def train(self, **keywords):
        """Returns the weights and the rewards of all steps."""
        self.trainer.train(**keywords)
        rewards = [entry["reward"] for entry in self.trainer.state.log_history if "reward" in entry]
        weights = self.trainer.accelerator.get_state_dict(self.trainer.model_wrapped)
        return torch.cat([torch.tensor(rewards), *(each.flatten() for each in weights.values())])


def sending(number):
    return lambda: os.kill(os.getpid(), number)


def checkpoints(folder):
    return sorted(int(each.name.partition("-")[2]) for each in folder.glob("checkpoint-*"))
