"""What the recipes and the notebooks share: settings for the hardware at hand, and the steps of a run."""

from agentenv_trl.recipe.command_line import parse_command_line
from agentenv_trl.recipe.export import export_run
from agentenv_trl.recipe.options import Options, SourceOptions, configure
from agentenv_trl.recipe.results import save_run, show_games
from agentenv_trl.recipe.run import Run

__all__ = ["Options", "Run", "SourceOptions", "configure", "export_run", "parse_command_line", "save_run", "show_games"]
