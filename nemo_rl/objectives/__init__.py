"""Advantages, losses and loss weights, as pure tensor functions."""
