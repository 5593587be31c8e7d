"""What the recipes and the notebooks share: settings for the hardware at hand, and the steps of a run."""

from agentenv_trl.recipe.options import Options, configure, parse_command_line
from agentenv_trl.recipe.results import save_run, show_games
from agentenv_trl.recipe.run import Run

__all__ = ["Options", "Run", "configure", "parse_command_line", "save_run", "show_games"]
