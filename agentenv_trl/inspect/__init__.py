"""Tools for looking at a world and at what a model did in it."""
