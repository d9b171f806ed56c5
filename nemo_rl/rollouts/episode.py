"""What the model did for one problem, as tokens."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nemo_rl.chat.messages import Messages
from nemo_rl.data.problems import Problem
from nemo_rl.generation.protocol import Completion
from nemo_rl.rollouts.scores import Failure, Score

LENGTH_LIMITS = ("max_new_tokens", "max_total_sequence_length")  # as stop reasons
# Of an episode of several turns.
_INTERRUPTIONS = ("timeout_seconds", "episode_timeout_seconds", "crash")
STOP_REASONS = ("finished", *LENGTH_LIMITS, "max_rollout_turns", *_INTERRUPTIONS, "error")


@dataclass(frozen=True)
class Branch:
    """One token sequence of an episode."""

    tokens: NDArray[np.int32]
    sampled: NDArray[np.bool_]  # [tokens], true where the model sampled the token in this very context
    logprobs: NDArray[np.float32]  # the sampler's, one for each sampled token
    versions: NDArray[np.int32]  # of the weights, one for each sampled token
    experts: NDArray[np.int16] | None = None  # as in a `Completion`: for all tokens but the last

    def followed_by(self, given: NDArray[np.int32], completion: Completion) -> "Branch":
        experts = completion.experts
        if experts is not None and self.experts is not None:  # an earlier turn's tokens were sampled under its choices
            experts = np.concatenate([self.experts, experts[len(self.experts) :]])
        return Branch(
            np.concatenate([self.tokens, given, completion.tokens]),
            np.concatenate([self.sampled, np.zeros(len(given), bool), np.ones(len(completion.tokens), bool)]),
            np.concatenate([self.logprobs, completion.logprobs]),
            np.concatenate([self.versions, completion.versions]),
            experts,
        )


_EMPTY = Branch(np.empty(0, np.int32), np.empty(0, bool), np.empty(0, np.float32), np.empty(0, np.int32))


@dataclass(frozen=True)
class Interaction:
    """An episode of several turns, as messages."""

    prompt: str | Messages  # in the form that the row has, with what an environment's reset has added
    messages: Messages  # all of them, in the order in which they came
    opening: int  # so many of them are the prompt
    turns: int = 0
    tool_calls: int = 0
    tool_failures: int = 0
    faults: tuple[Failure, ...] = ()  # to be shown; unlike a score's failures, they do not keep it from training
    needs_rewards: bool = True  # whether the functions of env.reward add to its score
    is_cut_short: bool = False  # whether its agent was kept from returning, or its model from answering


@dataclass(frozen=True)
class Episode:
    """One or more sequences with one reward. Each sampled token is marked in exactly one of them."""

    branches: tuple[Branch, ...] = ()
    text: str = ""  # of the last turn
    is_text_cut_off: bool = False  # whether a length limit has ended the last turn
    stop_reason: str = ""
    max_new_tokens: int = 0  # what it has sampled, and what the turn that came nearest to its limit had left
    score: Score = field(default_factory=Score)
    length_penalty: float = 0.0
    advantage: float | None = None  # None unless it is trained on
    interaction: Interaction | None = None  # None for a single turn

    def with_turn(self, prompt: NDArray[np.int32], completion: Completion) -> Self:
        """Add what was sampled after `prompt`. The episode forks unless that extends its last sequence."""
        *earlier, last = self.branches or [_EMPTY]
        if not np.array_equal(prompt[: len(last.tokens)], last.tokens):
            earlier, last = [*earlier, last], _EMPTY
        return replace(self, branches=(*earlier, last.followed_by(prompt[len(last.tokens) :], completion)))

    @property
    def sampled_tokens(self) -> NDArray[np.int32]:
        return np.concatenate([branch.tokens[branch.sampled] for branch in self.branches or [_EMPTY]])

    @property
    def truncated(self) -> bool:
        return self.stop_reason in LENGTH_LIMITS

    @property
    def is_unfinished(self) -> bool:
        """Whether it was ended from outside, while the user's code was still running or after that had died."""
        return self.stop_reason in _INTERRUPTIONS or bool(self.interaction and self.interaction.is_cut_short)


@dataclass(frozen=True)
class Group:
    """The episodes of one problem, whose rewards are compared with each other."""

    problem: Problem
    seed: int  # no other group of the step has it
    episodes: tuple[Episode, ...]

    @property
    def has_signal(self) -> bool:
        """Whether its rewards differ, before any shaping."""
        return len({episode.score.reward for episode in self.episodes if not math.isnan(episode.score.reward)}) > 1
