"""A conversation in which only one of the model's turns matters.

The user says a digit in each turn. Usually that is small talk, such as "chat 4", and any reply will do. Once it is a
quiz, such as "repeat 7", and the right reply is "7". A row's `script` has the user's messages, and `quiz` says which of
them is the quiz.
"""

from typing import Any

type Messages = list[dict[str, Any]]


def user(messages: Messages, script: list[str]) -> str | None:
    """Say the script's next message, or end the conversation."""
    said = sum(message["role"] == "user" for message in messages)
    return script[said] if said < len(script) else None


def repeats(model_turns: list[Messages], script: list[list[str]], quiz: list[int]) -> list[list[bool]]:
    """For each episode, a list with a reward for each turn: 1 for the right reply to the quiz, and otherwise 0."""
    rewards = []
    for turns, messages, quiz_turn in zip(model_turns, script, quiz, strict=True):
        digit = messages[quiz_turn].split()[-1]
        rewards.append([number == quiz_turn and turn["content"].strip() == digit for number, turn in enumerate(turns)])
    return rewards
