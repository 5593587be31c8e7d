"""Reading task files, `bundle.toml` and worlds that live in a file. `agentenv_trl.bundle` is the way in."""
