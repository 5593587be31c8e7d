"""Runs user code in other processes."""
