"""The learning step. It calls TRL's own loss, and skips the work that cannot change the gradient."""
