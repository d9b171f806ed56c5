"""Scoring completions with reward functions. Start at `Rewards` in `pool.py`."""
