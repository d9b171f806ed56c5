"""What the process of a game and the driver tell each other."""

from dataclasses import dataclass
from typing import Self

from nemo_rl.envs.content import Content


@dataclass(frozen=True)
class Rules:
    """What a trial of the game has found when the run starts. Every episode is played by it."""

    description: str  # of the game, for the model. A row's prompt takes its place
    action_meanings: str  # the part of the description that follows a row's prompt too
    about_colours: str  # how to read a text rendering that has colours
    instruction: str  # how to write an action
    render_mode: str | None  # the rendering that is shown in place of the observation
    usual_colour: str  # the colour that bare brackets stand for in a text rendering
    first_observation: str  # the text of an example
    shows_images: bool
    is_repeatable: bool  # whether the same seed gave the same first observation twice
    start_varies: bool  # whether other seeds gave another first observation
    lowest_reward: float  # of a step with a random action, and at most 0
    warnings: tuple[str, ...]  # for the user. Each follows the game's name

    def opening(self, observation: str, has_prompt: bool) -> str:
        """The text of the first message, after the row's prompt if it has one."""
        about_game = self.description
        if has_prompt:
            about_game = f"\n\nActions:\n{self.action_meanings}" if self.action_meanings else ""
        return f"{about_game}\n\nThe game now:\n{observation}\n\n{self.about_colours}{self.instruction}"


@dataclass(frozen=True)
class Move:
    """The outcome of a turn that was meant as an action."""

    reply: Content  # the next observation, or why the action cannot be read
    reward: float | None = None  # None if the action cannot be read
    terminated: bool = False
    truncated: bool = False

    @classmethod
    def unreadable(cls, reason: str, instruction: str) -> Self:
        return cls(Content(f"Error: Your action cannot be read. {reason}. {instruction}"))
