"""The driver's side of `env.gym`: a dialogue in which a turn without a call is an action, and the game answers it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from nemo_rl.base.failure import Failure
from nemo_rl.chat import reasoning
from nemo_rl.data.problems import Problem
from nemo_rl.data.seeds import reset_arguments
from nemo_rl.envs.content import ContentReader, WrongResult
from nemo_rl.envs.dialogue import Dialogue, DialogueEpisode, with_content
from nemo_rl.envs.gym.rules import Move, Rules
from nemo_rl.envs.gym.scoring import PendingScore, Tally
from nemo_rl.envs.processes import CodeFailed
from nemo_rl.envs.transcript import Reply
from nemo_rl.rollouts.episode import Episode
from nemo_rl.rollouts.runner import ScoreCall
from nemo_rl.rollouts.scores import Score

_GAME_SEEDS = 2**31  # many games pass their seed to code that takes no more


class GameDialogue(Dialogue):
    """Implements `Environment` for a game."""

    async def score(self, problem: Problem, episodes: Sequence[Episode], rewards: ScoreCall) -> list[Score]:
        """Return the final score of each episode of a group."""
        return await super().score(problem, self._with_game_scores(episodes), rewards)

    @property
    def _episode_class(self) -> type[DialogueEpisode]:
        return _GameEpisode

    def _with_game_scores(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Score the games of a group together, so that no turn without a step beats any step of the group."""
        rules = self.processes.description.game
        assert rules is not None
        tallies = [episode.score.tally if isinstance(episode.score, PendingScore) else None for episode in episodes]
        step_rewards = [reward for tally in tallies if tally for reward in tally.step_rewards.values()]
        lowest_reward = min([rules.lowest_reward, *step_rewards])
        scored = []
        for episode, tally in zip(episodes, tallies, strict=True):
            if tally:
                reward = tally.reward(len(episode.turn_lengths), lowest_reward, self.config.invalid_action_reward)
                episode = replace(episode, score=self.program_score(reward))
            scored.append(episode)
        return scored


class _GameEpisode(DialogueEpisode):
    """The state of one running game."""

    @cached_property
    def _tally(self) -> Tally:
        return Tally(self.env.max_turns)

    @property
    def _rules(self) -> Rules:
        rules = self.env.processes.description.game
        assert rules is not None
        return rules

    async def _converse(self) -> str:
        stop_reason = await super()._converse()
        limits, replies = self.env.chat.turns, self.transcript.replies
        if stop_reason == "max_total_sequence_length" and replies:
            cause = (
                f"A game filled the context of {limits.max_length:,} tokens after {len(replies)} of "
                f"{self.env.max_turns} turns, so it was broken off and penalised (raise "
                "policy.max_total_sequence_length, or lower max_rollout_turns)"
            )
            self.faults.append(Failure(cause, "game's context"))
        elif stop_reason in ("invalid_actions", "max_new_tokens") and replies[-1].is_cut_off:
            cause = (
                f"A game was broken off and penalised after a turn that was cut off at {limits.max_new_tokens:,} "
                "tokens (raise policy.generation.max_new_tokens if the model needs more)"
            )
            self.faults.append(Failure(cause, "game's turn length"))
        return stop_reason

    async def _begin(self, reader: ContentReader) -> None:
        """Reset the game. Append the instructions and the first observation to the prompt's last message."""
        rules, completer = self._rules, self.transcript.complete
        game_seed, options = reset_arguments(self.problem.row)
        if game_seed is None:
            game_seed = completer.group_seed % _GAME_SEEDS
        first = await self._ask_for_content("gym", "start_game", rules, game_seed, options, completer.seed, reader)
        assert first is not None
        has_prompt = bool(self.messages[-1]["content"].strip())
        self.observation = replace(first, text=rules.opening(first.text, has_prompt))
        self.messages[-1] = with_content(self.messages[-1], self.observation)

    def _can_answer_cut_off(self, reply: Reply) -> bool:
        return reply.turn.stop_reason == "max_new_tokens" and not reply.has_cut_off_call

    async def _move(self, reply: Reply, reader: ContentReader) -> Move:
        if reply.is_cut_off:  # what looks like its action may be the start of another
            return Move.unreadable("Your reply was too long, and was cut off", self._rules.instruction)
        opened = reasoning.unclosed_reasoning_tag(reply.prompt.text[-1000:])
        move: Move = await self._ask("gym", "act", reasoning.strip_reasoning(opened + reply.turn.text), reader)
        return move

    async def _answer(self, reply: Reply, reader: ContentReader) -> str | None:
        try:
            move = await self._move(reply, reader)
            content = await self._admit(move.reply)
        except CodeFailed as failed:  # the action may be the cause, so the episode is scored
            self.faults.append(failed.failure)
            return failed.stop_reason
        except WrongResult as error:
            self.faults.append(Failure(f"{self._name_of('gym')} {error}", "image"))
            return "error"
        self._tally.add(len(self.transcript.replies) - 1, move)
        if self._tally.is_over:
            return "finished"
        if self._tally.is_given_up:
            return "invalid_actions"
        self._add_user_message(content)
        return None

    async def _answer_tool_calls(self, reply: Reply) -> str | None:
        stop_reason = await super()._answer_tool_calls(reply)
        if not stop_reason:
            self._tally.tool_turns += 1
        return stop_reason

    async def _score(self, stop_reason: str) -> Score:
        return PendingScore(tally=self._tally)

    def _is_cut_short(self, stop_reason: str) -> bool:
        return self._tally.is_broken_off
