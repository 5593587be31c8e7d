"""Tasks in Harbor's format: a folder with an instruction, an image, hidden tests and a solution."""
