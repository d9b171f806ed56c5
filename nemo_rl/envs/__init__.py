"""Environments: what the model is shown, and when an episode ends."""
