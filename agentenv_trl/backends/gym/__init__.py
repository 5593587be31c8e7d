"""Environments with Gymnasium's interface, one for each episode or together in a fleet, and TextArena's games."""
