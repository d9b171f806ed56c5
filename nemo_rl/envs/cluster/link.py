"""The driver's link to one episode host.

A link has a thread for each direction. So it outlasts the episodes' event loop, which a restart replaces, and the host
still learns that the old loop's episodes were cancelled.
"""

import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from nemo_rl.base.secrets import add_secrets
from nemo_rl.envs.cluster.host import SILENCE_SECONDS, EpisodeHost
from nemo_rl.envs.cluster.messages import Cancel, Finished, Play, SampleTurn, TurnSampled, read_from_host, take_all
from nemo_rl.errors import UserError, first_line
from nemo_rl.runtime.ray.remote_actor import ClusterNode, Episodes, RemoteActor
from nemo_rl.runtime.user_code import IMPORT_SECONDS

_CLOSE_SECONDS = 15
_CONCURRENT_CALLS = 3  # `send`, `receive` and `close`


class HostLink:
    """Starts a host on `node`, in the background.

    Args:
        pickled_setup: A `HostSetup`.
        on_messages: Gets each batch of the host's messages, on the link's thread.
        on_change: Is called on the link's thread once the host is ready, and once it has ended.

    Attributes:
        has_started: Whether the host has built its environments.
        has_ended: Whether it has failed to start, is lost, or was closed.
        error: Why it has ended, if that was not `close`.
    """

    def __init__(
        self,
        node: ClusterNode,
        pickled_setup: bytes,
        on_messages: Callable[[list[SampleTurn | Finished]], None],
        on_change: Callable[["HostLink"], None],
    ) -> None:
        self.node = node
        self.has_started = False
        self.has_ended = False
        self.error: Exception | None = None
        self._on_messages = on_messages
        self._on_change = on_change
        self._outbox = SimpleQueue[bytes]()
        self._ending = threading.Lock()
        self._host = RemoteActor(EpisodeHost, node, Episodes, _CONCURRENT_CALLS)
        self._in_thread(lambda: self._start_and_receive(pickled_setup))

    @property
    def is_ready(self) -> bool:
        return self.has_started and not self.has_ended

    def send(self, message: Play | Cancel | TurnSampled) -> None:
        """Queue a message. Messages arrive in order."""
        self._outbox.put(pickle.dumps(message))

    def close(self) -> None:
        """End the host, with its episodes."""
        was_ready = self.is_ready
        if self._mark_ended(None):
            if was_ready:
                with suppress(ConnectionError):
                    self._host.call(_CLOSE_SECONDS, "close")
            self._host.end()

    def _start_and_receive(self, pickled_setup: bytes) -> None:
        secrets = self._host.call(IMPORT_SECONDS + SILENCE_SECONDS, "start", pickled_setup)
        if isinstance(secrets, UserError):
            with suppress(ConnectionError):
                self._host.call(_CLOSE_SECONDS, "close")
            raise secrets
        add_secrets(secrets)  # an episode may show its variables to the model, and so bring them into the samples
        self.has_started = True
        self._in_thread(self._send_queued)
        self._on_change(self)
        while not self.has_ended:
            messages = self._host.call(SILENCE_SECONDS, "receive")
            if messages:
                self._on_messages(list(map(read_from_host, messages)))

    def _send_queued(self) -> None:
        while True:
            messages = take_all(self._outbox)
            if self.has_ended:
                return
            self._host.call(SILENCE_SECONDS, "send", messages)

    def _in_thread(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                if self._mark_ended(error):
                    self._on_change(self)
                    self._host.end()

        threading.Thread(target=run, name="episode host", daemon=True).start()

    def _mark_ended(self, error: Exception | None) -> bool:
        """Return whether this is the first call."""
        with self._ending:
            if self.has_ended:
                return False
            self.error = error
            self.has_ended = True
        self._outbox.put(b"")  # wakes the sending thread
        return True

    def describe_error(self) -> str:
        """Why the host did not start."""
        cause = self.error if isinstance(self.error, UserError) else first_line(self.error or Exception())
        return f"Episodes cannot start on the node {self.node.address}: {cause}"
