"""Exact, packed RL post-training for language models."""
