"""Inventory: answer a question about a machine, or about its backup, which takes a second look-up.

Prompts, calls and results are short, so that a small pretrained model can learn this on a CPU.
"""

import random
import re
from collections.abc import Generator, Iterable

from agentenv_trl import Move, Score, SetupError, Task, ToolError, World, tool
from agentenv_trl.worlds.wordle import secret_words

FIELDS = ("rack", "port", "build")
_QUESTIONS = ("What is the {field} of {machine}?", "What is the {field} of the backup of {machine}?")
_SIZES = {"train": 2000, "eval": 500}


class Inventory(World):
    """A task's config has `machines`, each backed up by the next, a `field`, and `hops` from the first machine.

    A reply earns 1 if the right number is the only one in it.
    """

    needs_reply = True

    def __init__(self, expert_lapses: float = 0.0) -> None:
        """`expert_lapses` is how often the expert gives any field, which leaves GRPO something to learn."""
        self.expert_lapses = expert_lapses

    @classmethod
    def default_tasks(cls) -> Iterable[Task]:
        rng = random.Random(0)
        words = rng.sample(secret_words(), len(secret_words()))
        # The splits share no machine's name.
        for split, names in (("train", words[500:]), ("eval", words[:500])):
            for number in range(_SIZES[split]):
                machines, field, hops = rng.sample(names, 4), rng.choice(FIELDS), rng.randrange(len(_QUESTIONS))
                prompt = _QUESTIONS[hops].format(field=field, machine=machines[0])
                config = {"machines": machines, "field": field, "hops": hops}
                yield Task(id=f"{split}-{number}", split=split, prompt=prompt, config=config, max_calls=4)

    async def reset(self, task: Task) -> None:
        self.machines: list[str] = task.config.get("machines", [])
        self.field: str = task.config.get("field", "")
        self.hops: int = task.config.get("hops", 0)
        if not (isinstance(self.machines, list) and self.field in FIELDS and self.hops in range(len(self.machines))):
            raise SetupError(
                f"Task {task.id!r} needs config.machines (a list of names), config.field (one of {', '.join(FIELDS)}) "
                "and config.hops (less than the number of machines)."
            )
        numbers = iter(self.rng.sample(range(10, 100), len(FIELDS) * len(self.machines)))
        self.records = {name: {field: next(numbers) for field in FIELDS} for name in self.machines}

    @tool
    async def look_up(self, machine: str) -> str:
        """Get a machine's record."""
        if machine not in self.records:
            raise ToolError("There is no such machine.")
        backup = self.machines[(self.machines.index(machine) + 1) % len(self.machines)]
        return ", ".join(
            [*(f"{field} {number}" for field, number in self.records[machine].items()), f"backup {backup}"]
        )

    async def score(self, reply: str) -> Score:
        is_right = re.findall(r"\d+", reply) == [str(self.records[self.machines[self.hops]][self.field])]
        looked_up = [call.arguments.get("machine") for call in self.calls if not call.mistake]
        metrics = {"found_the_record": self.machines[self.hops] in looked_up}
        return Score(float(is_right), metrics=metrics | ({"solved_with_two_look_ups": is_right} if self.hops else {}))

    def expert(self, rng: random.Random) -> Generator[Move, str, None]:
        # It never errs in the number of look-ups. A model that chose that at random would soon make only one, since
        # such games are easier to win. No rollout could then win a question that needs two, so none would teach it.
        field = rng.choice(FIELDS) if rng.random() < self.expert_lapses else self.field
        for machine in self.machines[: self.hops + 1]:
            yield "look_up", {"machine": machine}
        yield f"{field} {self.records[self.machines[self.hops]][field]}"
