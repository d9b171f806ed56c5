"""Episodes in which tools, an environment and a simulated user answer the model."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from nemo_rl.chat.messages import Conversation, Messages
from nemo_rl.chat.rendering import ORIGIN, scrubbed
from nemo_rl.chat.template import Template
from nemo_rl.data.problems import Problem
from nemo_rl.envs.multi_turn import MultiTurn
from nemo_rl.envs.processes import CodeFailed, EpisodeProcess
from nemo_rl.envs.transcript import ContextFull, Reply, Transcript
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import Episode, Interaction
from nemo_rl.rollouts.runner import TokenCompleter
from nemo_rl.rollouts.scores import Failure, Score

_CHARACTERS_PER_TOKEN = 64  # no text that fits the context has more


class Dialogue(MultiTurn):
    async def play(self, problem: Problem, complete: TokenCompleter) -> Episode:
        assert problem.conversation is not None
        async with self.processes.start() as process:
            messages = list(problem.conversation.messages)
            return await _DialogueEpisode(self, problem, Transcript(self.chat, complete), process, messages).play()

    @cached_property
    def error_role(self) -> str:
        """Who says that a call was malformed. Some templates take a tool's message only after a call."""
        messages = [{"role": role, "content": "zq"} for role in ("user", "assistant", "tool")]
        try:
            template = Template.of(self.chat.encoder, Conversation(messages, self.processes.description.tools), ORIGIN)
            template.check_whole(template.render(add_generation_prompt=True))
        except UserError:
            return "user"
        return "tool"


@dataclass
class _DialogueEpisode:
    env: Dialogue
    problem: Problem
    transcript: Transcript
    process: EpisodeProcess
    messages: Messages
    observation: str = ""  # what the environment's reset has added to the prompt
    tool_calls: int = 0
    tool_failures: int = 0
    faults: list[Failure] = field(default_factory=list)
    _is_calling: bool = False  # whether the model's last turn was a tool call, malformed or not

    async def play(self) -> Episode:
        env, opening, score = self.env, len(self.messages), Score()
        scores_itself = env.processes.description.has_get_reward
        reason = "episode_timeout_seconds"
        try:
            try:
                async with asyncio.timeout(env.config.episode_timeout_seconds) as deadline:
                    reason = await self._converse()
            except TimeoutError:
                if not deadline.expired():
                    raise
                self.faults.append(env.overtime())
            if scores_itself and self.process.is_idle:
                score = env.own_score(await self._ask("environment", "get_reward"))
            elif scores_itself:
                score = env.unfinished_score(reason)
        except CodeFailed as failed:
            reason, score = failed.stop_reason, Score(failures=[failed.failure])
        await self._clean_up()
        if not (self.transcript.replies or score.failures):
            score = Score(failures=[Failure(f"{reason} ended the episode before its first turn", f"first {reason}")])
        prompt = self.problem.prompt
        prompt = prompt + self.observation if isinstance(prompt, str) else [*prompt[:-1], self.messages[opening - 1]]
        counts = len(self.transcript.replies), self.tool_calls, self.tool_failures
        needs_rewards = not score.failures and (env.config.reward is not None or not scores_itself)
        # A conversation with a simulated user may be meant to last until a limit. A run of tool calls is not.
        is_cut_short = reason == "error" or (reason != "finished" and self._is_calling)
        interaction = Interaction(
            prompt, self.messages, opening, *counts, tuple(self.faults), needs_rewards, is_cut_short
        )
        return replace(self.transcript.episode(reason), score=score, interaction=interaction)

    async def _converse(self) -> str:
        """Returns the stop reason."""
        env, row, opening = self.env, self.problem.row.columns, self.problem.conversation
        assert opening is not None
        limit = _CHARACTERS_PER_TOKEN * env.chat.turns.max_length
        seeds = self.transcript.complete.group_seed, self.transcript.complete.seed
        self.observation = scrubbed(await self._ask("environment", "begin", *seeds, row, limit) or "")
        self.messages[-1] = self.messages[-1] | {"content": self.messages[-1]["content"] + self.observation}
        if not self.messages[-1]["content"].strip():
            raise CodeFailed("The row", Failure("has no prompt, and env.environment's reset returned none", "prompt"))
        for turn in range(1, env.max_turns + 1):
            try:
                prompt = self.transcript.prompt(replace(opening, messages=self.messages))
            except ContextFull:
                return "max_total_sequence_length"
            except UserError as error:
                if turn == 1:
                    raise CodeFailed("A turn", Failure(f"has no prompt ({error})", "template")) from None
                # The model may have caused it, by what it made a tool or the user say. So the episode is scored.
                self.faults.append(Failure(f"A turn has no prompt ({error})", "template"))
                return "error"
            reply = await self.transcript.reply(prompt, env.processes.description.tools)
            self.messages.append(reply.message)
            self._is_calling = "tool_calls" in reply.message or bool(
                reply.malformed and env.processes.description.tools
            )
            if reply.is_cut_off:
                return reply.turn.stop_reason
            if self._is_calling:
                if lost := await self._answer_calls(reply):
                    return lost
            elif (
                not env.config.user or (text := await self._ask("user", "ask_user", self.messages, row, limit)) is None
            ):
                return "finished"
            elif turn < env.max_turns:
                self.messages.append({"role": "user", "content": scrubbed(text)})
        return "max_rollout_turns"

    async def _answer_calls(self, reply: Reply) -> str | None:
        """Returns the stop reason if the process is lost."""
        config, calls = self.env.config, reply.message.get("tool_calls", [])
        self.tool_calls += len(calls) or 1
        if not calls:
            self.tool_failures += 1
            self.messages.append(
                {
                    "role": self.env.error_role,
                    "content": f"Error: Malformed tool call. {scrubbed(reply.malformed):.300}",
                }
            )
            return None
        functions = [call["function"] for call in calls]
        try:
            results = await self.process.ask(
                "A tool", config.timeout_seconds, "call_tools", functions, config.max_tool_output_chars
            )
        except CodeFailed as failed:
            self.tool_failures += 1
            names = ", ".join(dict.fromkeys(function["name"] for function in functions))
            self.faults.append(replace(failed.failure, cause=f"{failed.failure.cause} (called: {names:.200})"))
            return failed.stop_reason
        for call, result in zip(calls, results, strict=True):
            name = call["function"]["name"]
            self.messages.append(
                {"role": "tool", "name": name, "tool_call_id": call["id"], "content": scrubbed(result.text)}
            )
            if result.failure:
                self.tool_failures += 1
                self.faults.append(replace(result.failure, cause=f"The tool {name:.80} {result.failure.cause}"))
        return None

    async def _clean_up(self) -> None:
        try:
            if self.env.config.environment and self.process.is_idle:
                await self._ask("environment", "end")
        except CodeFailed as failed:
            self.faults.append(failed.failure)

    async def _ask(self, key: str, method: str, *arguments: Any) -> Any:
        config = self.env.config
        what = f"env.{key}={name}" if (name := getattr(config, key)) else "The start of an episode"
        return await self.process.ask(what, config.timeout_seconds, method, *arguments)
