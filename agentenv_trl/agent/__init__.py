"""Plays an agent that the user wrote, which asks the policy for its turns through an OpenAI-compatible endpoint."""
