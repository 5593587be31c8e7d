"""The built-in worlds. Each is written against the public API alone, and is loaded by its name."""
