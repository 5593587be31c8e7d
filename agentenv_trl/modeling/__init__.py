"""Runs a transformers model on tokens that are not one sequence. The sampler and the learning step both do that."""
