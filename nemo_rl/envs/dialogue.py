"""The multi-turn environment for `env.tools`, `env.environment`, `env.user` and `env.mcp_servers`.

This module runs the episode's loop: the model takes a turn, the tools or the simulated user answer it, and so on until
the episode ends. `gym/dialogue.py` adds a game to it. For an episode whose loop is the user's program, see `agent.py`.
"""

import asyncio
import os
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from nemo_rl.base.failure import CRASHED, Failure
from nemo_rl.chat.images import IMAGE_MARK, images_of
from nemo_rl.chat.messages import Conversation, Message, Messages
from nemo_rl.chat.rendering import ORIGIN, sanitize_text
from nemo_rl.chat.template import Template
from nemo_rl.data.problems import Problem
from nemo_rl.envs.content import ORIGIN as RESULT_ORIGIN
from nemo_rl.envs.content import Content, ContentReader, ToolResult, WrongResult
from nemo_rl.envs.multi_turn import MultiTurn
from nemo_rl.envs.processes import CodeFailed, EpisodeProcess
from nemo_rl.envs.reward_values import MODEL_TURNS, RewardValue, UnusableReward
from nemo_rl.envs.transcript import ContextFull, Reply, Transcript
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import Episode, Interaction
from nemo_rl.rollouts.runner import TokenCompleter
from nemo_rl.rollouts.scores import Score

# A generous bound. The episode's process uses it to cut text that cannot fit the context, before sending it here.
_MAX_CHARS_PER_TOKEN = 64
# A semaphore belongs to one event loop, and a run that restarts its workers has a new one.
_server_starts = WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]()


class Dialogue(MultiTurn):
    """Implements `Environment` for tools, an environment class, a simulated user and MCP servers."""

    async def play(self, problem: Problem, complete: TokenCompleter) -> Episode:
        """Run one episode, in a fresh process."""
        assert problem.conversation is not None
        async with self.processes.start() as process:
            messages = list(problem.conversation.messages)
            return await self._episode_class(self, problem, Transcript(self.chat, complete), process, messages).play()

    @property
    def _episode_class(self) -> type["DialogueEpisode"]:
        return DialogueEpisode

    @property
    def server_starts(self) -> AbstractAsyncContextManager[Any]:
        """Limits how many episodes start their MCP servers at once. Hundreds together would all time out."""
        if not any(server.command for server in self.config.servers):
            return nullcontext()
        return _server_starts.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(2 * (os.cpu_count() or 1)))

    @cached_property
    def error_role(self) -> str:
        """The role of the message that tells the model of a malformed tool call.

        It is "tool", unless the chat template accepts a tool's message only after a valid call.
        """
        messages = [{"role": role, "content": "zq"} for role in ("user", "assistant", "tool")]
        try:
            template = Template.of(self.chat.encoder, Conversation(messages, self.processes.description.tools), ORIGIN)
            template.check_whole(template.render(add_generation_prompt=True))
        except UserError:
            return "user"
        return "tool"


@dataclass
class DialogueEpisode:
    """The state of one running episode."""

    env: Dialogue
    problem: Problem
    transcript: Transcript
    process: EpisodeProcess
    messages: Messages
    observation: Content = field(default=Content(""))  # what the environment's reset has added to the prompt
    tool_calls: int = 0
    tool_failures: int = 0
    faults: list[Failure] = field(default_factory=list)  # they are reported, but the episode is still scored
    _last_turn_is_call: bool = False  # whether the model's last turn was a tool call, even a malformed or cut-off one

    async def play(self) -> Episode:
        env = self.env
        prompt_message_count = len(self.messages)
        has_get_reward = env.processes.description.has_get_reward
        score = Score()
        try:
            stop_reason = await self._converse_with_deadline()
            if has_get_reward:
                score = await self._score(stop_reason)
        except CodeFailed as failed:
            stop_reason = failed.stop_reason
            score = Score(failures=[failed.failure])
        await self._clean_up()
        if not self.transcript.replies and not score.failures:
            failure = Failure(f"{stop_reason} ended the episode before its first turn", f"first {stop_reason}")
            score = Score(failures=[failure])

        # Reward functions get the prompt in the row's form, with the observation added.
        prompt = self.problem.prompt
        if isinstance(prompt, str) and not self.observation.images:
            prompt += self.observation.text
        elif isinstance(prompt, str):  # only a message can hold an image
            prompt = [self.messages[prompt_message_count - 1]]
        else:
            prompt = [*prompt[:-1], self.messages[prompt_message_count - 1]]
        later_messages = enumerate(self.messages[prompt_message_count:])
        interaction = Interaction(
            prompt=prompt,
            messages=self.messages,
            opening=prompt_message_count,
            turns=len(self.transcript.replies),
            tool_calls=self.tool_calls,
            tool_failures=self.tool_failures,
            faults=tuple(self.faults),
            needs_rewards=not score.failures and (env.config.reward is not None or not has_get_reward),
            is_cut_short=self._is_cut_short(stop_reason),
            turn_positions=tuple(index for index, message in later_messages if message["role"] == "assistant"),
        )
        return replace(self.transcript.episode(stop_reason), score=score, interaction=interaction)

    async def _score(self, stop_reason: str) -> Score:
        if not self.process.is_idle:  # a tool has hung or crashed, so the environment cannot be asked
            return self.env.unfinished_score(stop_reason)
        return self.env.program_score(await self._ask_for_reward(stop_reason))

    def _is_cut_short(self, stop_reason: str) -> bool:
        """A conversation with a simulated user may be meant to last until a limit. A series of tool calls is not."""
        return stop_reason == "error" or (stop_reason != "finished" and self._last_turn_is_call)

    async def _converse_with_deadline(self) -> str:
        try:
            async with asyncio.timeout(self.env.config.episode_timeout_seconds) as deadline:
                return await self._converse()
        except TimeoutError:
            if not deadline.expired():
                raise
            self.faults.append(self.env.episode_timeout_failure())
            return "episode_timeout_seconds"

    async def _converse(self) -> str:
        """Alternate the model's turns with the answers to them. Return the stop reason."""
        env = self.env
        tools = env.processes.description.tools
        reader = ContentReader(_MAX_CHARS_PER_TOKEN * env.chat.turns.max_length, env.chat.images.takes_images)
        assert self.problem.conversation is not None
        await env.chat.images.admit(images_of(self.messages), self.problem.row.origin)
        if env.config.mcp_servers:
            async with env.server_starts:
                await self._connect()
        await self._begin(reader)

        for turn in range(1, env.max_turns + 1):
            try:
                prompt = self.transcript.prompt(replace(self.problem.conversation, messages=self.messages))
            except ContextFull:
                return "max_total_sequence_length"
            except UserError as error:  # the chat template has refused the conversation
                if turn == 1:
                    raise CodeFailed("A turn", Failure(f"has no prompt ({error})", "template")) from None
                # The model may be the cause, through what it made a tool or the user say. So the episode is scored.
                self.faults.append(Failure(f"A turn has no prompt ({error})", "template"))
                return "error"

            reply = await self.transcript.reply(prompt, tools)
            self.messages.append(reply.message)
            has_call = "tool_calls" in reply.message or bool(reply.malformed and tools)
            self._last_turn_is_call = has_call or reply.has_cut_off_call
            if env.processes.description.takes_model_turns:
                await self._ask("environment", "add_turn", reply.message)
            if reply.is_cut_off and not self._can_answer_cut_off(reply):
                return reply.turn.stop_reason

            if self._last_turn_is_call:
                stop_reason = await self._answer_tool_calls(reply)
            else:
                stop_reason = await self._answer(reply, reader)
            if stop_reason:
                return stop_reason
        return "max_rollout_turns"

    def _can_answer_cut_off(self, reply: Reply) -> bool:
        """Whether the episode goes on after this turn, which a limit on tokens has ended."""
        return False

    async def _answer(self, reply: Reply, reader: ContentReader) -> str | None:
        """Answer a turn that has no call. Return a stop reason if the episode ends with it."""
        if not self.env.config.user:
            return "finished"
        content = await self._ask_for_content("user", "ask_user", self.messages, self.problem.row.columns, reader)
        if content is None:
            return "finished"
        self._add_user_message(content)
        return None

    def _add_user_message(self, content: Content) -> None:
        if len(self.transcript.replies) < self.env.max_turns:  # otherwise the model would never see it
            self.messages.append(with_content({"role": "user"}, content))

    async def _connect(self) -> None:
        """Open the sessions with the MCP servers. The episode's process limits the time of each, and reports why."""
        server_of_tool = self.env.processes.description.server_of_tool
        await self.process.ask("env.mcp_servers", None, "connect", server_of_tool)

    async def _begin(self, reader: ContentReader) -> None:
        """Seed the process and reset the environment. Append the observation to the prompt's last message."""
        completer = self.transcript.complete
        row = self.problem.row.columns
        seeds = completer.group_seed, completer.seed
        self.observation = await self._ask_for_content("environment", "begin", *seeds, row, reader) or Content("")
        self.messages[-1] = with_content(self.messages[-1], self.observation)
        if not self.messages[-1]["content"].strip():
            raise CodeFailed("The row", Failure("has no prompt, and env.environment's reset returned none", "prompt"))

    async def _answer_tool_calls(self, reply: Reply) -> str | None:
        """Run the reply's tool calls, and append their results. Return a stop reason if a process is lost."""
        config = self.env.config
        calls = reply.message.get("tool_calls", [])
        if not calls:
            self.tool_calls += 1
            self.tool_failures += 1
            text = f"Error: Malformed tool call. {sanitize_text(reply.malformed):.300}"
            self.messages.append({"role": self.env.error_role, "content": text})
            return None

        self.tool_calls += len(calls)
        functions = [call["function"] for call in calls]
        reader = ContentReader(config.max_tool_output_chars, self.env.chat.images.takes_images)
        try:
            results = await self.process.ask("A tool", config.timeout_seconds, "call_tools", functions, reader)
        except CodeFailed as failed:
            self.tool_failures += 1
            names = ", ".join(dict.fromkeys(function["name"] for function in functions))
            self.faults.append(replace(failed.failure, cause=f"{failed.failure.cause} (called: {names:.200})"))
            return failed.stop_reason
        for call, result in zip(calls, results, strict=True):
            name = call["function"]["name"]
            try:
                content = await self._admit(result.content)
            except WrongResult as error:
                result = ToolResult.of_unusable_image(error)
                content = result.content
            self.messages.append(with_content({"role": "tool", "name": name, "tool_call_id": call["id"]}, content))
            if result.failure:
                self.tool_failures += 1
                self.faults.append(replace(result.failure, cause=f"The tool {name:.80} {result.failure.cause}"))
        has_lost_a_server = any(result.failure and result.failure.kind == CRASHED for result in results)
        return "crash" if has_lost_a_server else None

    async def _ask_for_reward(self, stop_reason: str) -> RewardValue:
        """Return the result of the environment's `get_reward`. A list then has a number for each turn."""
        reward: RewardValue = await self._ask("environment", "get_reward")
        turn_count = len(self.transcript.replies)
        if stop_reason != "finished":  # the environment cannot know where a limit has ended the episode
            return reward.with_length(turn_count)
        try:
            reward.check_length(
                turn_count,
                f"A turn without a call counts too. Give get_reward or reset the parameter {MODEL_TURNS}, which lists "
                "the turns",
            )
        except UnusableReward as error:
            raise CodeFailed(self._name_of("environment"), error.failure) from None
        return reward

    async def _clean_up(self) -> None:
        keys = [key for key in ("environment", "gym", "mcp_servers") if key in self.env.config.program]
        try:
            if keys and self.process.is_idle:
                await self._ask(keys[0], "end")
        except CodeFailed as failed:
            self.faults.append(failed.failure)

    async def _ask(self, key: str, method: str, *arguments: Any) -> Any:
        """Call a method of `Program`. A failure is blamed on the code that `env.{key}` names."""
        return await self.process.ask(self._name_of(key), self.env.config.timeout_seconds, method, *arguments)

    async def _ask_for_content(self, key: str, method: str, *arguments: Any) -> Content | None:
        """`_ask`, for a method that returns something to tell the model."""
        content = await self._ask(key, method, *arguments)
        try:
            return None if content is None else await self._admit(content)
        except WrongResult as error:
            raise CodeFailed(self._name_of(key), Failure(str(error), "image")) from None

    async def _admit(self, content: Content) -> Content:
        """Prepare content from the episode's process for a message. Raises `WrongResult` for an unusable image."""
        try:
            images = await self.env.chat.images.admit(content.images, RESULT_ORIGIN)
        except UserError as error:
            raise WrongResult.of_image(error) from None
        return Content(IMAGE_MARK.join(sanitize_text(content.text.split(IMAGE_MARK))), tuple(images))

    def _name_of(self, key: str) -> str:
        names = self.env.config.program.get(key)
        return f"env.{key}={', '.join(names)}" if names else "The start of an episode"


def with_content(message: Message, content: Content) -> Message:
    """Copy a message, with `content` appended to any that it has."""
    message = message | {"content": message.get("content", "") + content.text}
    return message | {"images": [*message.get("images", ()), *content.images]} if content.images else message
