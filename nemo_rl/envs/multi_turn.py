"""The base of the multi-turn environments, `Dialogue` and `Agent`: their limits, and how their episodes are scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nemo_rl.base.failure import Failure
from nemo_rl.data.problems import Problem
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.names import short_name
from nemo_rl.envs.processes import EpisodeProcesses
from nemo_rl.envs.reward_values import RewardValue, weighted_turns
from nemo_rl.envs.transcript import Chat
from nemo_rl.rollouts.episode import Episode, Interaction
from nemo_rl.rollouts.group_images import prompt_images
from nemo_rl.rollouts.runner import ScoreCall
from nemo_rl.rollouts.scores import Call, Score

# The `Failure.kind` of an unfinished episode that is left out of training, because env.unfinished_reward is null.
_UNFINISHED = "unfinished"


@dataclass
class MultiTurn:
    """Implements the `Environment` protocol, except for `play`.

    A subclass's `play` stores in `Episode.score` the reward that the user's environment or agent returned, if any.
    `score` then adds the functions of `env.reward`.
    """

    config: EnvConfig
    chat: Chat
    processes: EpisodeProcesses
    max_turns: int

    @property
    def max_episodes(self) -> int:
        """How many episodes may run at once."""
        return self.config.max_concurrent_episodes

    async def score(self, problem: Problem, episodes: Sequence[Episode], rewards: ScoreCall) -> list[Score]:
        """Return the final score of each episode of a group."""
        scores = [self._score_from_play(episode) for episode in episodes]
        to_score = {
            index: episode.interaction
            for index, episode in enumerate(episodes)
            if episode.interaction and episode.interaction.needs_rewards
        }
        if not to_score:
            return scores
        texts = []
        dialogues = []
        for index, interaction in to_score.items():
            texts.append("" if _ends_in_a_tool_call(interaction) else episodes[index].text)  # a call is no answer
            dialogues.append((interaction.prompt, interaction.messages[interaction.opening :]))
        call = Call(
            prompt=problem.prompt,
            answer=problem.answer,
            columns=problem.row.columns,
            texts=texts,
            tokens=[episodes[index].sampled_tokens.tolist() for index in to_score],
            dialogues=dialogues,
            cut_off=[episodes[index].is_text_cut_off for index in to_score],
            prompt_images=[prompt_images(problem, episodes[index]) for index in to_score],
            turn_positions=[interaction.turn_positions for interaction in to_score.values()],
        )
        for index, from_functions in zip(to_score, await rewards(call), strict=True):
            scores[index] = _add_scores(scores[index], from_functions)
        return scores

    def program_score(self, reward: RewardValue) -> Score:
        """Wrap a reward that the user's agent, environment or game has returned."""
        name = short_name(self.config.agent or self.config.environment or self.config.gym or "")
        return Score(
            reward.total,
            parts={name: reward.total},
            metrics=reward.metrics,
            turn_rewards=reward.turns or (),
            turn_parts={name: reward.turns} if reward.turns else {},
        )

    def unfinished_score(self, stop_reason: str) -> Score:
        """Score an episode that was ended before the user's agent or environment could return a reward.

        By default it gets `env.unfinished_reward`. If it were left out of training, the model would lose nothing by
        never finishing.
        """
        if self.config.unfinished_reward is None:
            return Score(failures=[Failure(f"{stop_reason} ended the episode before it had a reward", _UNFINISHED)])
        return self.program_score(RewardValue(self.config.unfinished_reward))

    def episode_timeout_failure(self) -> Failure:
        """Return the failure to report for an episode that has exceeded `env.episode_timeout_seconds`."""
        seconds = self.config.episode_timeout_seconds
        return Failure(f"An episode took longer than env.episode_timeout_seconds={seconds:g}", "episode time-out")

    def _score_from_play(self, episode: Episode) -> Score:
        """Return the score that `play` gave the episode.

        If the user's code failed after the model's first turn, the model may be the cause, so the reward becomes 0.
        """
        score = episode.score
        is_left_out = not episode.branches or any(failure.kind == _UNFINISHED for failure in score.failures)
        if score.failures and not is_left_out and self.config.functions:
            return replace(score, reward=0.0)
        return score


def _add_scores(from_environment: Score, from_functions: Score) -> Score:
    """Add the score of the environment's `get_reward`, if the episode has one, to the score of `env.reward`."""
    if not from_environment.parts:
        return from_functions
    # The environment's part comes first, because the accuracy metric is the mean of the first part.
    # It also wins if a function has the same name.
    (name,) = from_environment.parts
    metrics = dict(from_functions.metrics)
    for key, value in from_environment.metrics.items():
        metrics[f"{name}/{key}" if key in from_functions.metrics else key] = value
    score = replace(
        from_functions,
        parts={**from_environment.parts, **_without(from_functions.parts, name)},
        turn_parts={**from_environment.turn_parts, **_without(from_functions.turn_parts, name)},
        weights=_without(from_functions.weights, name),
        metrics=metrics,
    )
    if from_functions.no_function_applies:
        return replace(score, reward=from_environment.reward, turn_rewards=from_environment.turn_rewards, failures=())
    if from_functions.failures:
        return score
    turn_rewards = weighted_turns([(1.0, from_environment.turn_rewards), (1.0, from_functions.turn_rewards)])
    return replace(score, reward=from_environment.reward + from_functions.reward, turn_rewards=turn_rewards)


def _without[T](values: Mapping[str, T], name: str) -> dict[str, T]:
    return {key: value for key, value in values.items() if key != name}


def _ends_in_a_tool_call(interaction: Interaction) -> bool:
    for message in reversed(interaction.messages):
        if message["role"] == "assistant":
            return "tool_calls" in message
    return False
