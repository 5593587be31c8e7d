"""Runs user code in other processes. `interface.py` says what a runner provides."""
