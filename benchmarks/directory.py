"""A table of questions about made-up firms, the search tool that answers them, and a world whose expert uses it."""

import random

from agentenv_trl import Task, World, tool
from agentenv_trl.worlds.wordle import secret_words

CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Kyoto", "Dakar", "Quito", "Turin", "Leeds", "Porto", "Hanoi", "Accra")
QUESTIONS = {"city": "In which city is the firm {}?", "founded": "In which year was the firm {} founded?"}
_rng = random.Random(0)
FIRMS = {
    word.title(): {"city": _rng.choice(CITIES), "founded": str(_rng.randrange(1900, 2000))}
    for word in _rng.sample(secret_words(), 600)
}
_ASKED = {firm: _rng.choice(list(QUESTIONS)) for firm in FIRMS}
ROWS = [
    {"question": QUESTIONS[field].format(firm), "answer": FIRMS[firm][field], "split": "test" if at < 100 else "train"}
    for at, (firm, field) in enumerate(_ASKED.items())
]


def search(query: str) -> str:
    """Search the register of firms."""
    found = [(word, FIRMS[word]) for word in query.title().split() if word in FIRMS][:3]
    lines = [f"{firm} was founded in {record['founded']}, and is in {record['city']}." for firm, record in found]
    return "\n".join(lines) or "Nothing was found."


class Directory(World):
    """The table's training rows, with an expert to fit a teacher to."""

    needs_reply = True

    @classmethod
    def default_tasks(cls):
        for firm, row in zip(FIRMS, ROWS, strict=True):
            if row["split"] == "train":
                yield Task(id=firm, prompt=row["question"], config={"answer": row["answer"]})

    @tool
    def search(self, query: str) -> str:
        """Search the register of firms."""
        return search(query)

    def score(self, reply):
        return float(reply == self.task.config["answer"])

    def expert(self, rng):
        yield "search", {"query": self.task.id}
        yield self.task.config["answer"]
