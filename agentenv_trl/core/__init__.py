"""Tasks, worlds, tools and episodes. Imports only the standard library and pydantic, and Pillow for an image."""
