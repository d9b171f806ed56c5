"""What the environments of several turns share: their limits, and how their episodes are scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nemo_rl.data.problems import Problem
from nemo_rl.envs.config import EnvConfig, short_name
from nemo_rl.envs.processes import EpisodeProcesses
from nemo_rl.envs.transcript import Chat
from nemo_rl.rollouts.episode import Episode, Interaction
from nemo_rl.rollouts.runner import ScoreCall
from nemo_rl.rollouts.scores import Call, Failure, Score

_UNFINISHED = "unfinished"  # the kind of failure with which env.unfinished_reward=null leaves an episode out


@dataclass
class MultiTurn:
    """Implements `Environment`, but for `play`. That leaves in an episode's score what its own code gave it."""

    config: EnvConfig
    chat: Chat
    processes: EpisodeProcesses
    max_turns: int

    @property
    def max_episodes(self) -> int:
        return self.config.max_concurrent_episodes

    async def score(self, problem: Problem, episodes: Sequence[Episode], rewards: ScoreCall) -> list[Score]:
        scores = list(map(self._score_after_play, episodes))
        asked = {
            index: episode.interaction
            for index, episode in enumerate(episodes)
            if episode.interaction and episode.interaction.needs_rewards
        }
        if not asked:
            return scores
        call = Call(
            prompt=problem.prompt,
            answer=problem.answer,
            columns=problem.row.columns,
            # A tool call is no answer.
            texts=["" if _ends_in_a_call(talk) else episodes[index].text for index, talk in asked.items()],
            tokens=[episodes[index].sampled_tokens.tolist() for index in asked],
            dialogues=[(talk.prompt, talk.messages[talk.opening :]) for talk in asked.values()],
            cut_off=[episodes[index].is_text_cut_off for index in asked],
        )
        for index, from_functions in zip(asked, await rewards(call), strict=True):
            scores[index] = _added(scores[index], from_functions)
        return scores

    def _score_after_play(self, episode: Episode) -> Score:
        """Code that fails after the model's first turn may have failed on that turn, so the episode is trained on."""
        score = episode.score
        is_left_out = not episode.branches or any(failure.kind == _UNFINISHED for failure in score.failures)
        if score.failures and not is_left_out and self.config.functions:
            return replace(score, reward=0.0)
        return score

    def own_score(self, reward: float) -> Score:
        return Score(reward, {short_name(self.config.agent or self.config.environment or ""): reward})

    def unfinished_score(self, stop_reason: str) -> Score:
        """For an episode that its own code cannot score. Were it left out, never ending would cost a model nothing."""
        if self.config.unfinished_reward is None:
            return Score(failures=[Failure(f"{stop_reason} ended the episode before it had a reward", _UNFINISHED)])
        return self.own_score(self.config.unfinished_reward)

    def overtime(self) -> Failure:
        seconds = self.config.episode_timeout_seconds
        return Failure(f"An episode took longer than env.episode_timeout_seconds={seconds:g}", "episode time-out")


def _added(from_environment: Score, from_functions: Score) -> Score:
    """The score of `get_reward`, if the episode has one, plus that of `env.reward`."""
    if not from_environment.parts:
        return from_functions
    # The environment's part comes first, so accuracy is its mean.
    parts = {**from_environment.parts, **from_functions.parts, **from_environment.parts}
    if from_functions.no_function_applies:
        return replace(from_functions, reward=from_environment.reward, parts=parts, failures=())
    if from_functions.failures:
        return replace(from_functions, parts=parts)
    return replace(from_functions, reward=from_environment.reward + from_functions.reward, parts=parts)


def _ends_in_a_call(interaction: Interaction) -> bool:
    return "tool_calls" in next((own for own in reversed(interaction.messages) if own["role"] == "assistant"), {})
