"""The multi-turn environment for `env.agent`, in which the user's program runs the whole episode.

The agent runs in the episode's process, and calls the model through the server in `endpoint/`, in any of its protocols.
Each completion that it requests becomes a turn of the episode.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from nemo_rl.base.failure import Failure
from nemo_rl.chat.messages import Messages, Tools
from nemo_rl.chat.parser_choice import NO_PARSER
from nemo_rl.chat.rendering import PrefixCache, sanitize_text
from nemo_rl.compat.http_clients import is_about_a_cut_off_reply, quotes_status
from nemo_rl.data.problems import Problem
from nemo_rl.envs.content import ContentReader
from nemo_rl.envs.deliveries import Deliveries
from nemo_rl.envs.endpoint.errors import ApiError, ContextOverflow, ThreadUnsupported, invalid_key_error
from nemo_rl.envs.endpoint.server import Endpoint, PendingTurn
from nemo_rl.envs.endpoint.system_messages import has_developer_role
from nemo_rl.envs.endpoint.turn_request import ConversationReader, TurnRequest
from nemo_rl.envs.multi_turn import MultiTurn
from nemo_rl.envs.processes import CodeFailed, timed_out
from nemo_rl.envs.reward_values import RewardValue, UnusableReward
from nemo_rl.envs.transcript import Chat, ContextFull, Prompt, Reply, Transcript
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import LENGTH_LIMITS, Episode, Interaction
from nemo_rl.rollouts.runner import ScoreCall, TokenCompleter
from nemo_rl.rollouts.scores import Score

MAX_IDLE_REQUESTS = 50  # in a row. A request is idle if it is refused or repeated. More mean that the agent loops
# The codes of an `ApiError` that mean that the episode has reached a limit, and the stop reason for each.
_STOP_REASONS = {
    "context_length_exceeded": "max_total_sequence_length",
    "request_too_large": "max_total_sequence_length",
    "max_rollout_turns": "max_rollout_turns",
}
_LIMIT_STATUSES = (400, 413)  # the HTTP statuses of those errors

type _SamplingTask = asyncio.Task[list[Reply]]  # samples the choices of one request
# A prefix tree of conversations. An edge is a message's role, text and images, or None for one of the assistant.
type _MessageTree = dict[tuple[object, ...] | None, _MessageTree]


@dataclass
class Agent(MultiTurn):
    """Implements `Environment` for a user's agent."""

    endpoint: Endpoint | None  # None in a driver that only scores episodes, which other nodes play
    has_returned_a_reward: bool = False  # in any group that has been scored so far
    has_reported_a_schema: bool = False

    async def play(self, problem: Problem, complete: TokenCompleter) -> Episode:
        """Run the agent for one episode, in a fresh process."""
        return await _AgentEpisode(self, problem, Transcript(self.chat, complete)).play()

    async def score(self, problem: Problem, episodes: Sequence[Episode], rewards: ScoreCall) -> list[Score]:
        """Return the final score of each episode of a group."""
        self.has_returned_a_reward |= any(episode.score.parts for episode in episodes)
        return await super().score(problem, [self._with_unfinished_score(episode) for episode in episodes], rewards)

    def _with_unfinished_score(self, episode: Episode) -> Episode:
        """If the agent scores its episodes, give `env.unfinished_reward` to an episode that was cut short.

        Otherwise `env.reward` would score only these episodes, on a scale that might pay better than finishing.
        """
        interaction = episode.interaction
        agent_scores = self.has_returned_a_reward or self.config.reward is None
        if not (agent_scores and interaction and interaction.is_cut_short and interaction.needs_rewards):
            return episode
        score = self.unfinished_score(episode.stop_reason)
        return replace(episode, score=score, interaction=replace(interaction, needs_rewards=False))


@dataclass
class _MessageLog:
    """The messages of an episode, for reward functions and stored samples.

    Each request repeats earlier messages. The log has each message once, in the order in which it came.
    """

    messages: Messages = field(default_factory=list)
    prompt_message_count: int = 0  # how many messages the first request had
    turn_positions: list[int] = field(default_factory=list)  # of the replies, among the messages after the prompt
    _tree: _MessageTree = field(default_factory=dict)  # of all conversations so far
    _recent_nodes: PrefixCache[_MessageTree] = field(default_factory=PrefixCache)  # tree nodes of recent requests

    def add(self, request_messages: Messages, reply: Reply) -> None:
        """Append the request's messages that the log lacks, and then the reply."""
        known = self._recent_nodes.find(request_messages)
        node = known.value if known else self._tree
        known_count = len(known.messages) if known else 0
        for message in sanitize_text(request_messages[known_count:]):
            # An agent may send a reply back without its reasoning, so a reply's content is not compared.
            edge = None
            if message["role"] != "assistant":
                edge = (message["role"], message["content"], *message.get("images", ()))
            if edge not in node:
                self.messages.append(message)
            node = node.setdefault(edge, {})
        self._recent_nodes.add(request_messages, node, known)
        node.setdefault(None, {})
        self.prompt_message_count = self.prompt_message_count or len(request_messages)
        self.turn_positions.append(len(self.messages) - self.prompt_message_count)
        self.messages.append(reply.message)


class _AgentEpisode:
    """The state of one running episode. The endpoint calls it through the `ServedEpisode` protocol."""

    def __init__(self, env: Agent, problem: Problem, transcript: Transcript) -> None:
        self._env = env
        self._problem = problem
        self._transcript = transcript
        self._what = f"env.agent={env.config.agent}"  # names the agent in error messages
        self._reader = ConversationReader(has_developer_role(env.chat.encoder))
        self._log = _MessageLog()
        self._deliveries = Deliveries()
        self._faults: list[Failure] = []  # they are reported, but the episode is still scored
        self._schema_field: str | None = None  # in which a request has asked for structured output

        self._running_tasks: set[_SamplingTask] = set()
        # Both are keyed by the digest of a request: the turns whose client has hung up, and the latest turn.
        self._undelivered: dict[bytes, list[PendingTurn]] = {}
        self._latest: dict[bytes, PendingTurn] = {}

        self._turn_count = 0  # including turns that are still being sampled
        self._idle_requests = 0
        self._limit_reached: str | None = None  # the stop reason, if a request has hit a limit since the last turn
        self._inactivity_timeout: asyncio.Timeout | None = None  # set while the agent runs
        self._sampler_error: BaseException | None = None  # ends the whole run

    @property
    def chat(self) -> Chat:
        return self._env.chat

    async def play(self) -> Episode:
        config = self._env.config
        reward = None
        failed = None
        interruption = None  # the stop reason, if the agent was kept from returning
        try:
            async with asyncio.timeout(config.episode_timeout_seconds) as deadline:
                reward = self._matched_to_turns(await self._run_agent())
        except CodeFailed as error:
            failed = error
        except TimeoutError:
            if deadline.expired():
                interruption = "episode_timeout_seconds"
                self._faults.append(self._env.episode_timeout_failure())
            elif self._idle_requests > MAX_IDLE_REQUESTS:
                interruption = self._limit_reached or "max_rollout_turns"
            else:
                failure = timed_out(config.timeout_seconds, "neither returned nor sent a request")
                failed = CodeFailed(self._what, failure)
        if self._sampler_error:
            raise self._sampler_error

        if failed:
            interruption, score = self._after_failure(failed)
        else:
            score = self._score_without_failure(reward, is_interrupted=interruption is not None)
        self._report_ignored_schema()
        return self._episode(score, interruption)

    @contextmanager
    def accept(self, request: TurnRequest, digest: bytes, is_retry: bool) -> Iterator[PendingTurn]:
        """Sample replies to a request, unless it repeats one whose replies never arrived. See `ServedEpisode`."""
        if self._undelivered.get(digest):
            turn = self._undelivered[digest].pop(0)
            self._idle_requests += 1
        elif is_retry and digest in self._latest:  # the response was lost on its way
            turn = self._latest[digest]
            self._idle_requests += 1
        else:
            turn = self._start_sampling(request)
            self._schema_field = self._schema_field or request.schema_field
            self._latest[digest] = turn
            self._running_tasks.add(turn.task)
            turn.task.add_done_callback(self._on_task_done)
            self._idle_requests = 0
            self._limit_reached = None
        self._reset_inactivity_timeout()
        try:
            with self._deliveries.waiting():
                yield turn
        except (asyncio.CancelledError, ConnectionError):
            self._undelivered.setdefault(digest, []).append(turn)
            raise

    def deliver(self, turn: PendingTurn) -> Sequence[Reply]:
        """Return the replies of a turn whose sampling has ended, and count them as received by the agent."""
        if turn.task.cancelled():  # the episode has ended
            raise invalid_key_error()
        if turn.task.exception():
            raise ApiError(500, "The generator has failed, and the run ends.")
        self._deliveries.add(turn.task)
        return turn.task.result()

    def count_tokens(self, request: TurnRequest) -> int:
        """Return the length that a request's prompt would have. A new reader leaves the episode's caches alone."""
        conversation = ConversationReader(self._reader.has_developer_role).read(request)
        with self._refusing_bad_prompts(request):
            return self._transcript.count_tokens(conversation)

    def on_refusal(self, error: ApiError) -> None:
        """Note that the endpoint has answered one of the agent's requests with an error."""
        self._idle_requests += 1
        if error.code in _STOP_REASONS:
            self._limit_reached = _STOP_REASONS[error.code]
        elif error.status == 400 and not isinstance(error, ThreadUnsupported):
            # Report it, since the agent may swallow the error.
            self._faults.append(Failure(f"The endpoint refused a request of env.agent ({error})", f"400 {error.code}"))
            if error.code == "chat_template":  # the model may be the cause, so the episode is still scored
                self._limit_reached = "error"
        self._reset_inactivity_timeout()

    async def _run_agent(self) -> RewardValue | None:
        """Run the agent in a new process, and serve its requests. Return its reward, if it gives one."""
        env = self._env
        assert env.endpoint is not None
        try:
            async with env.processes.start() as process, asyncio.timeout(env.config.timeout_seconds) as timeout:
                self._inactivity_timeout = timeout
                # Without an environment, `Program.begin` only seeds the process.
                seed = self._transcript.complete.seed
                await process.ask(self._what, None, "begin", 0, seed, {}, ContentReader(0, takes_images=False))
                with env.endpoint.serving(self) as api_key:
                    row = self._problem.row.columns
                    return await process.ask(self._what, None, "run_agent", env.endpoint.url, api_key, row)
        finally:
            self._inactivity_timeout = None
            for task in self._running_tasks:  # a turn that nobody has read is not trained on
                task.cancel()

    def _matched_to_turns(self, reward: RewardValue | None) -> RewardValue | None:
        """Turn the agent's list of rewards into one with a number for each turn. Raises `CodeFailed` if it cannot."""
        turns = self._transcript.replies
        if reward is None or reward.turns is None or not turns:
            return reward
        received = self._deliveries.count
        if len(reward.turns) == len(turns) != received:  # it has also counted the replies that it did not wait for
            return reward
        if self._limit_reached:  # it may have counted a refused request, or turns that it had planned
            reward = reward.with_length(received) if received else replace(reward, turns=None)
        try:
            reward.check_length(received, "Give a number for each reply that the agent has received")
        except UnusableReward as error:
            raise CodeFailed(self._what, error.failure) from None
        return replace(reward, turns=reward.turns and self._deliveries.by_turn(reward.turns, turns))

    def _after_failure(self, failed: CodeFailed) -> tuple[str, Score]:
        """Return the stop reason and the score of an episode whose agent has raised, hung or crashed."""
        has_turns = bool(self._transcript.replies)
        if has_turns and failed.stop_reason != "error":  # a time-out or a crash, so the episode counts as unfinished
            self._faults.append(failed.failure)
            return failed.stop_reason, Score()
        if has_turns and self._limit_reached:
            # Most likely the agent's HTTP client has raised on the limit's error, which is not worth reporting.
            if not quotes_status(failed.failure.cause, _LIMIT_STATUSES):
                self._faults.append(failed.failure)
            return self._limit_reached, Score()
        if has_turns and self._transcript.replies[-1].is_cut_off and is_about_a_cut_off_reply(failed.failure.cause):
            stop_reason = self._transcript.replies[-1].turn.stop_reason
            return stop_reason if stop_reason in LENGTH_LIMITS else "max_new_tokens", Score()
        return failed.stop_reason, Score(failures=[failed.failure])

    def _score_without_failure(self, reward: RewardValue | None, is_interrupted: bool) -> Score:
        """Score an episode whose agent has not failed. An empty `Score` leaves the scoring to `Agent.score`."""
        config = self._env.config
        if not self._transcript.replies:
            return Score(failures=[Failure(f"{self._what} ended without a turn of the model", "no turn")])
        if reward is not None:
            return self._env.program_score(reward)
        if not is_interrupted and config.reward is None and config.functions and self._problem.answer is None:
            # Only the math grader is left to score the episode, and it needs a gold answer.
            failure = Failure(f"{self._what} returned no reward, and env.reward is not set", "no reward")
            return Score(failures=[failure])
        return Score()

    def _report_ignored_schema(self) -> None:
        """Only the first episode with a schema gets the fault, because checkpoints leave out groups with faults."""
        if self._schema_field and not self._env.has_reported_a_schema:
            self._env.has_reported_a_schema = True
            cause = (
                "The model does not see the schema of structured output, so make sure that the instructions have it. "
                f"{self._what} has sent one in {self._schema_field}"
            )
            self._faults.append(Failure(cause, "ignored schema"))

    def _episode(self, score: Score, interruption: str | None) -> Episode:
        """Build the finished episode. `interruption` is the stop reason, if the agent was kept from returning."""
        replies = self._transcript.replies
        valid_calls = sum(len(reply.message.get("tool_calls", ())) for reply in replies)
        malformed_calls = sum(reply.malformed is not None for reply in replies)
        interaction = Interaction(
            prompt=self._problem.prompt or self._log.messages[: self._log.prompt_message_count] or "",
            messages=self._log.messages,
            opening=self._log.prompt_message_count,
            turns=len(replies),
            tool_calls=valid_calls + malformed_calls,
            tool_failures=malformed_calls,
            faults=tuple(self._faults),
            needs_rewards=not score.parts and not score.failures,
            is_cut_short=interruption is not None,
            turn_positions=tuple(self._log.turn_positions),
        )
        stop_reason = "finished"
        if replies and replies[-1].turn.stop_reason in LENGTH_LIMITS:
            stop_reason = replies[-1].turn.stop_reason
        episode = self._transcript.episode(interruption or self._limit_reached or stop_reason)
        return replace(episode, score=score, interaction=interaction)

    def _start_sampling(self, request: TurnRequest) -> PendingTurn:
        """Start a task that samples the replies to a request.

        Raises `ApiError` if the request exceeds the episode's limits, or the chat template cannot render it.
        """
        chat = self._env.chat
        max_turns = self._env.max_turns
        choice_count = request.choice_count
        if self._turn_count + choice_count > max_turns:
            message = f"The episode has had its {max_turns} turns."
            if self._turn_count < max_turns:
                message = f"n={choice_count} is more than the episode has left of its {max_turns} turns."
                self._faults.append(Failure(f"The endpoint refused a request of env.agent ({message})", "n"))
            raise ApiError(400, message, "max_rollout_turns")

        conversation = self._reader.read(request)
        with self._refusing_bad_prompts(request):
            prompt = self._transcript.prompt(conversation)
        tools = conversation.tools if request.parses_calls else None
        if tools and not chat.parser.name:
            raise ApiError(400, NO_PARSER, "no_tool_parser", "tools")
        self._turn_count += choice_count
        task = asyncio.create_task(self._sample(request, conversation.messages, prompt, tools))
        return PendingTurn(task, prompt.token_count)

    @contextmanager
    def _refusing_bad_prompts(self, request: TurnRequest) -> Iterator[None]:
        """Turn the errors of rendering a prompt into an `ApiError`."""
        try:
            yield
        except ContextFull as error:
            raise ContextOverflow(error.token_count, self.chat.turns.max_length, request.messages_field) from None
        except UserError as error:
            raise ApiError(400, str(error), "chat_template", request.messages_field) from None

    async def _sample(
        self, request: TurnRequest, messages: Messages, prompt: Prompt, tools: Tools | None
    ) -> list[Reply]:
        async def sample_choice() -> Reply:
            reply = await self._transcript.reply(prompt, tools, request.max_tokens, sanitize_text(request.stop))
            self._log.add(messages, reply)
            return reply

        return await asyncio.gather(*(sample_choice() for _ in range(request.choice_count)))

    def _on_task_done(self, task: _SamplingTask) -> None:
        self._running_tasks.discard(task)
        if not task.cancelled():
            self._sampler_error = self._sampler_error or task.exception()
            self._reset_inactivity_timeout()

    def _reset_inactivity_timeout(self) -> None:
        """Give the agent `env.timeout_seconds` for its next request. Waiting for the model does not count."""
        timeout = self._inactivity_timeout
        if timeout is None or timeout.expired():
            return
        now = asyncio.get_running_loop().time()
        if self._sampler_error or self._idle_requests > MAX_IDLE_REQUESTS:
            timeout.reschedule(now)  # end the episode
        elif self._running_tasks:
            timeout.reschedule(None)
        else:
            timeout.reschedule(now + self._env.config.timeout_seconds)
