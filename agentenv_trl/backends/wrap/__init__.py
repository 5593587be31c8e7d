"""`AgentEnv.wrap`: a plain TRL environment class, unchanged, played as a world."""
