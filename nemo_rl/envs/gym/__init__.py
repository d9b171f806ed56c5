"""`env.gym`: a Gymnasium environment, played as a conversation. It is called a game here, as `env` means much else.

`game.py` runs in the episode's process. It is the only way to `actions.py` and `instructions.py`, which need
gymnasium. `dialogue.py`, `rules.py` and `scoring.py` are used by the driver, which does not import gymnasium.
"""
