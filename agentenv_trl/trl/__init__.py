"""Training with TRL. Start at `trainer.py`. Importing this package loads neither TRL nor torch."""
