"""Samplers continue token ids. Each takes requests at any time, and batches those that are waiting."""
