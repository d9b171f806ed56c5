"""Environments: what the model is asked, when an episode ends, and how it is scored.

An environment has the `play` and `score` of the `Environment` protocol in `rollouts/`. There are three:
`single_turn.py`, `dialogue.py` (tools and simulated users) and `agent.py` (a user's program behind an HTTP endpoint).
`rewards/` calls the reward functions, of which `math/` is the default.
"""
