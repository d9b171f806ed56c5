"""Episodes and their groups: what the model did for a problem, as tokens, and how that becomes a batch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_rl.base.failure import Failure
from nemo_rl.base.image import Images
from nemo_rl.batch import Batch, Prompt
from nemo_rl.chat.messages import Messages
from nemo_rl.data.problems import Problem
from nemo_rl.generation.protocol import Completion
from nemo_rl.rollouts.scores import Score

# Why an episode ends. Each limit is named after its config key.
LENGTH_LIMITS = ("max_new_tokens", "max_total_sequence_length")
_INTERRUPTIONS = ("timeout_seconds", "episode_timeout_seconds", "crash")
STOP_REASONS = ("finished", *LENGTH_LIMITS, "max_rollout_turns", "invalid_actions", *_INTERRUPTIONS, "error")
_ROUNDING = 1e-12  # the relative error up to which two ways of adding up the same rewards count as equal


@dataclass(frozen=True)
class Branch:
    """One token sequence of an episode: a prompt, and the turns that extend it."""

    tokens: NDArray[np.int32]
    sampled: NDArray[np.bool_]  # [tokens], true where the model sampled the token in this very context
    logprobs: NDArray[np.float32]  # the engine's, one for each sampled token
    versions: NDArray[np.int32]  # for each sampled token, the version of the weights that sampled it
    experts: NDArray[np.int16] | None = None  # as in a `Completion`: for all tokens but the last
    images: Images = ()  # those that its placeholder tokens stand for

    def first_prompt(self) -> Prompt:
        """The tokens before the first sampled one, with their images."""
        tokens = self.tokens[: self.sampled.argmax()]
        placeholders = (tokens == self.images[0].placeholder_id).sum() if self.images else 0
        ends = accumulate(image.placeholders for image in self.images)
        return Prompt(tokens.tolist(), self.images[: sum(end <= placeholders for end in ends)])

    def is_continued_by(self, prompt: NDArray[np.int32], images: Images) -> bool:
        """Whether a prompt begins with this branch. Different images can have the same placeholder tokens."""
        return np.array_equal(prompt[: len(self.tokens)], self.tokens) and images[: len(self.images)] == self.images

    def followed_by(self, given: NDArray[np.int32], completion: Completion, images: Images = ()) -> "Branch":
        """Return this branch extended by the `given` input tokens with their `images`, and then by `completion`."""
        experts = completion.experts
        if experts is not None and self.experts is not None:  # earlier turns keep the experts that they sampled with
            experts = np.concatenate([self.experts, experts[len(self.experts) :]])
        return Branch(
            tokens=np.concatenate([self.tokens, given, completion.tokens]),
            sampled=np.concatenate([self.sampled, np.zeros(len(given), bool), np.ones(len(completion.tokens), bool)]),
            logprobs=np.concatenate([self.logprobs, completion.logprobs]),
            versions=np.concatenate([self.versions, completion.versions]),
            experts=experts,
            images=self.images + images,
        )


_EMPTY = Branch(np.empty(0, np.int32), np.empty(0, bool), np.empty(0, np.float32), np.empty(0, np.int32))
# In a batch, this stands for an episode that ended before its first turn, so that minibatches keep their size.
_PLACEHOLDER = replace(_EMPTY, tokens=np.zeros(1, np.int32), sampled=np.zeros(1, bool))


@dataclass(frozen=True)
class Interaction:
    """The messages and counts of an episode with tools, an environment, a simulated user or an agent."""

    prompt: str | Messages  # in the form that the row has, with what an environment's reset has added
    messages: Messages  # all of them, in the order in which they came
    opening: int  # how many of the messages are the prompt
    turns: int = 0
    tool_calls: int = 0
    tool_failures: int = 0
    faults: tuple[Failure, ...] = ()  # errors of the user's code that are shown, but do not fail the episode
    needs_rewards: bool = True  # whether the functions of env.reward add to its score
    is_cut_short: bool = False  # whether its agent was kept from returning, or its model from answering
    turn_positions: tuple[int, ...] = ()  # the index of each of the model's turns among the messages after the prompt


@dataclass(frozen=True)
class Episode:
    """One attempt of the model at a problem: one or more token sequences with one reward.

    An episode has several sequences, called branches, if the prompt of a turn does not extend the turn before it. Each
    sampled token is a target in exactly one branch.

    Attributes:
        text: The text of the model's last turn.
        turn_lengths: The number of sampled tokens in each of the model's turns.
        score (Score): The result of scoring. `score.parts` maps each reward function's name to its unweighted value.
        advantage (float | numpy.ndarray | None): None until :func:`advantages.with_advantages` sets it to a number, or
            to an array with a value for each sampled token.
    """

    branches: tuple[Branch, ...] = ()
    turn_lengths: tuple[int, ...] = ()
    text: str = ""
    is_text_cut_off: bool = False  # whether a length limit has ended the last turn
    stop_reason: str = ""
    max_new_tokens: int = 0  # its sampled tokens, plus the room that was left in the turn nearest to its limit
    score: Score = field(default_factory=Score)
    interaction: Interaction | None = None  # None for a single turn
    # The algorithm sets the rest.
    length_penalty: float = 0.0
    advantage: float | NDArray[np.float32] | None = None
    is_masked: bool = False  # whether its tokens are left out of the loss

    @property
    def reward(self) -> float:
        """The weighted sum of the reward functions' values. It is NaN if no function applies to the episode's row."""
        return self.score.reward

    @property
    def turn_rewards(self) -> NDArray[np.float64]:
        """The reward of each of the model's turns. They add up to :attr:`reward`.

        A reward that was given for the whole episode counts for the last turn.
        """
        rewards = np.zeros(len(self.turn_lengths))
        given = self.score.turn_rewards[: len(rewards)]
        rewards[: len(given)] = given
        rest = self.reward - math.fsum(given)
        if not abs(rest) <= _ROUNDING * math.fsum(map(abs, given)):  # a NaN reward gets here too
            rewards[-1:] += rest
        return rewards

    @property
    def turn_returns(self) -> NDArray[np.float64]:
        """For each of the model's turns, the sum of :attr:`turn_rewards` from that turn on.

        The first is :attr:`reward`, even if the episode ended before its first turn.
        """
        return np.append(self.reward, self.turn_rewards[:0:-1].cumsum()[::-1])

    @property
    def token_rewards(self) -> NDArray[np.float32]:
        """A reward for each sampled token: each turn's reward on the turn's last token, and 0 on the others.

        The length penalty is subtracted at the last token. An episode whose reward is NaN has 0 everywhere.
        """
        rewards = np.zeros(sum(self.turn_lengths), np.float32)
        if self.turn_lengths and not math.isnan(self.reward):
            rewards[np.cumsum(self.turn_lengths) - 1] = self.turn_rewards
            rewards[-1] -= self.length_penalty
        return rewards

    @property
    def sampled_tokens(self) -> NDArray[np.int32]:
        """The token ids that the model sampled, over all turns."""
        return np.concatenate([branch.tokens[branch.sampled] for branch in self.branches or [_EMPTY]])

    @property
    def truncated(self) -> bool:
        """Whether a length limit ended the episode."""
        return self.stop_reason in LENGTH_LIMITS

    @property
    def is_unfinished(self) -> bool:
        """Whether it was ended from outside, while the user's code was still running or after it had crashed."""
        return self.stop_reason in _INTERRUPTIONS or bool(self.interaction and self.interaction.is_cut_short)

    def with_turn(self, prompt: NDArray[np.int32], completion: Completion, images: Images = ()) -> Self:
        """Add what was sampled after `prompt`. The episode forks into a new branch unless `prompt` extends its last.

        `images` are those of the whole prompt.
        """
        *earlier, last = self.branches or [_EMPTY]
        if not last.is_continued_by(prompt, images):
            earlier.append(last)
            last = _EMPTY
        extended = last.followed_by(prompt[len(last.tokens) :], completion, images[len(last.images) :])
        return replace(self, branches=(*earlier, extended), turn_lengths=(*self.turn_lengths, len(completion.tokens)))


@dataclass(frozen=True)
class Group:
    """The episodes that were sampled for one prompt, whose rewards are compared with each other.

    Attributes:
        problem (Problem): The prompt. `problem.row.columns` is its row of the data, as a dict. An image in it is a
            PIL image, which is decoded each time that its column is read.
        episodes (tuple[Episode, ...]): The prompt's episodes.
    """

    problem: Problem
    seed: int  # no other group of the step has it
    episodes: tuple[Episode, ...]


def episodes_of(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def to_batch(episodes: Sequence[Episode]) -> Batch:
    """A batch with a sequence for each branch, whose targets are the sampled tokens. A masked episode has no targets.

    It has the per-sequence column `episode`, and the per-target columns `advantage` (0 for an episode without one),
    `reward`, `generation_logprobs` and `version`. With router replay, it also has the experts that the engine chose.
    """
    branches: list[Branch] = []
    episode_numbers: list[int] = []
    advantages = [np.empty(0, np.float32)]
    rewards = [np.empty(0, np.float32)]
    for number, episode in enumerate(episodes):
        for branch in episode.branches or [_PLACEHOLDER]:
            branches.append(_without_targets(branch) if episode.is_masked else branch)
            episode_numbers.append(number)
        if not episode.is_masked:
            advantage = np.asarray(0.0 if episode.advantage is None else episode.advantage, np.float32)
            advantages.append(np.broadcast_to(advantage, len(episode.sampled_tokens)))
            rewards.append(episode.token_rewards)
    batch = Batch(
        tokens=torch.from_numpy(np.concatenate([branch.tokens for branch in (_EMPTY, *branches)], dtype=np.int64)),
        mask=torch.from_numpy(np.concatenate([branch.sampled for branch in (_EMPTY, *branches)])),
        offsets=torch.tensor([0, *(len(branch.tokens) for branch in branches)]).cumsum(0),
    )
    batch = batch.with_images([branch.images for branch in branches])
    batch = batch.with_experts([branch.experts for branch in branches]).with_sequences(episode=episode_numbers)
    return batch.with_targets(
        advantage=np.concatenate(advantages),
        reward=np.concatenate(rewards),
        generation_logprobs=np.concatenate([branch.logprobs for branch in (_EMPTY, *branches)]),
        version=np.concatenate([branch.versions for branch in (_EMPTY, *branches)]),
    )


def with_floors(episodes: Sequence[Episode]) -> list[Episode]:
    """Return the compared `episodes` with :func:`floored` applied to their returns from each turn on.

    Flooring only the sums would not do. If an honest episode earns 5 and then -3, failing in the second turn with 0
    would be the better choice at that turn.
    """
    floored_by_turn = [floored(returns, episodes) for returns in returns_by_turn(episodes)]
    result = []
    for episode, at_each_turn in zip(episodes, zip(*floored_by_turn, strict=True), strict=True):
        returns = at_each_turn[: len(episode.turn_returns)]
        if not np.array_equal(returns, episode.turn_returns, equal_nan=True):
            before_last = tuple(here - following for here, following in pairwise(returns))
            turn_rewards = (*before_last, returns[-1]) if any(before_last) else ()
            episode = replace(episode, score=replace(episode.score, reward=returns[0], turn_rewards=turn_rewards))
        result.append(episode)
    return result


def returns_by_turn(episodes: Sequence[Episode]) -> list[list[float]]:
    """For each turn, every episode's return from that turn on. One with fewer turns gives the return of its last."""
    by_episode = [episode.turn_returns.tolist() for episode in episodes]
    most_turns = max(map(len, by_episode), default=0)
    return [[returns[min(turn, len(returns) - 1)] for returns in by_episode] for turn in range(most_turns)]


def floored(values: Sequence[float], episodes: Sequence[Episode]) -> list[float]:
    """Given one value for each of the compared `episodes`, lower the values of failed and unfinished episodes.

    The policy learns whatever scores best. So nothing that it can cause, such as text on which the reward raises or an
    episode that never ends, may score above an honest wrong answer.

    An unfinished episode gets at most the value of the worst finished one. A failed one gets 0 or the lowest value of
    the others, whichever is lower. NaN marks an episode that is left out, and stays.

    The rewards of a group have been through this function. Use it on any other score that you compare in their place.

    Args:
        values: A number for each episode.
        episodes: The episodes that are compared with each other.
    """
    result = list(values)
    counted = [index for index, value in enumerate(values) if not math.isnan(value)]
    failed = [index for index in counted if episodes[index].score.failures]
    scored = [index for index in counted if not episodes[index].score.failures]

    worst_finished = min((values[index] for index in scored if not episodes[index].is_unfinished), default=math.inf)
    for index in scored:
        if episodes[index].is_unfinished:
            result[index] = min(values[index], worst_finished)

    lowest = min([0.0, *(result[index] for index in scored)])
    for index in failed:
        result[index] = lowest
    return result


def _without_targets(branch: Branch) -> Branch:
    return replace(branch, sampled=np.zeros_like(branch.sampled), logprobs=_EMPTY.logprobs, versions=_EMPTY.versions)
