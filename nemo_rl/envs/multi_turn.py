"""What the environments of several turns share: their limits, and how their episodes are scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nemo_rl.data.problems import Problem
from nemo_rl.envs.processes import EpisodeProcesses
from nemo_rl.envs.transcript import Chat
from nemo_rl.rewards.config import EnvConfig, short_name
from nemo_rl.rewards.outcomes import Call, Failure, Score
from nemo_rl.rollouts.episode import Episode, Interaction
from nemo_rl.rollouts.runner import ScoreCall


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
        scores = [episode.score for episode in episodes]
        asked = {n: own for n, episode in enumerate(episodes) if (own := episode.interaction) and own.needs_rewards}
        if not asked:
            return scores
        texts = ["" if _ends_in_a_call(own) else episodes[n].text for n, own in asked.items()]  # a call is no answer
        tokens = [episodes[n].sampled_tokens.tolist() for n in asked]
        dialogues = [(own.prompt, own.messages[own.opening :]) for own in asked.values()]
        cut_off = [episodes[n].is_text_cut_off for n in asked]
        call = Call(
            problem.prompt, problem.answer, problem.row.columns, texts, tokens, dialogues=dialogues, cut_off=cut_off
        )
        for number, given in zip(asked, await rewards(call), strict=True):
            if (first := scores[number]).parts:
                given = replace(given, reward=first.reward + given.reward, parts={**given.parts, **first.parts})
            scores[number] = given
        return scores

    def own_score(self, reward: float) -> Score:
        return Score(reward, {short_name(self.config.agent or self.config.environment or ""): reward})

    def unfinished_score(self, stop_reason: str) -> Score:
        """For an episode that its own code cannot score. Were it left out, never ending would cost a model nothing."""
        if self.config.unfinished_reward is None:
            return Score(failures=[Failure(f"{stop_reason} ended the episode before it had a reward", stop_reason)])
        return self.own_score(self.config.unfinished_reward)

    def overtime(self) -> Failure:
        seconds = self.config.episode_timeout_seconds
        return Failure(f"An episode took longer than env.episode_timeout_seconds={seconds:g}", "episode time-out")


def _ends_in_a_call(interaction: Interaction) -> bool:
    return "tool_calls" in next((own for own in reversed(interaction.messages) if own["role"] == "assistant"), {})
