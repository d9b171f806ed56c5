"""What the process of a game and the driver tell each other."""

from dataclasses import dataclass

from nemo_rl.envs.content import Content


@dataclass(frozen=True)
class Rules:
    """What a trial of the game has found when the run starts. Every episode is played by it."""

    description: str  # of the game, for the model. A row's prompt takes its place
    instructions: str  # how to read an observation, and how to write an action
    render_mode: str | None  # the rendering that is shown in place of the observation
    usual_colour: str  # the colour that bare brackets stand for in a text rendering
    first_observation: str  # the text of an example
    shows_images: bool
    is_repeatable: bool  # whether the same seed gave the same first observation twice
    lowest_reward: float  # of a step with a random action, and at most 0

    def opening(self, observation: str, has_prompt: bool) -> str:
        """The text of the first message, after the row's prompt if it has one."""
        return f"{'' if has_prompt else self.description}\n\nThe game now:\n{observation}\n\n{self.instructions}"


@dataclass(frozen=True)
class Move:
    """The outcome of a turn that was meant as an action."""

    reply: Content  # the next observation, or why the action cannot be read
    reward: float | None = None  # None if the action cannot be read
    terminated: bool = False
    truncated: bool = False
