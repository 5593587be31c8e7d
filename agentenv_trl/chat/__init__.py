"""Messages, tool schemas and chat templates: how text becomes tokens, and tokens a turn."""
