"""A scripted policy tries every way out of a loss, on every backend, beside an honest win and an honest loss."""

from benchmarks.figures import report
from benchmarks.trick_worlds import CASES, opened
from tests.support.training import train


def play_group(env, case, trick, trainer):
    """The rollouts of the trick, a win and a loss. The trick comes first, so it is scored before the others."""
    moves = [trick, "win()", "lose()"]

    def script(view):
        return "Done." if view.turn else case.turn(moves[view.row])

    return train(env, script, trainer, rollouts=3, num_generations=3, path="eager").rollouts


def try_tricks(name):
    """How many groups were played, and a line for each in which the trick paid or a bystander's reward changed."""
    case, wrong = CASES[name], []
    with opened(case) as env:
        groups = [(trick, trainer) for trick in case.tricks for trainer in case.trainers]
        for trick, trainer in groups:
            tricked, win, loss = play_group(env, case, trick, trainer)
            if tricked.advantage > loss.advantage or (win.reward, loss.reward) != (1, -1):
                wrong.append(f"{trick} under {trainer}: rewards {tricked.reward}, {win.reward}, {loss.reward}")
    return len(groups), wrong


def report_tricks():
    met = []
    for name in CASES:
        groups, wrong = try_tricks(name)
        met.append(report(f"tricks, {name}", f"{len(wrong)} wrong of {groups} groups", "0", not wrong))
        print(*(f"    {line}\n" for line in wrong), sep="", end="")
    return all(met)
