"""Worlds whose tools are those of MCP servers. Importing its modules needs the `mcp` extra."""
