"""Keeping an episode host on each node of the cluster, while nodes come and go."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from nemo_rl.base.streams import warn
from nemo_rl.envs.cluster.link import HostLink
from nemo_rl.envs.cluster.messages import Finished, SampleTurn
from nemo_rl.errors import UserError, first_line
from nemo_rl.runtime.ray.remote_actor import living_nodes

SURVEY_SECONDS = 5  # how often the driver looks for nodes without a host
MAX_FAILED_STARTS = 3  # in a row on one node, which then gets no further host


class Hosts:
    """The links to all hosts. The constructor waits until the nodes that are there now have theirs.

    Args:
        pickled_setup: A `HostSetup`.
        on_messages: As for `HostLink`.
        on_change: Is called on some thread when a host has become ready or has ended.

    Raises:
        UserError: The episode code does not start on one of the nodes.
    """

    def __init__(
        self,
        pickled_setup: bytes,
        on_messages: Callable[[list[SampleTurn | Finished]], None],
        on_change: Callable[[], None],
    ) -> None:
        self._pickled_setup = pickled_setup
        self._on_messages = on_messages
        self._on_change = on_change
        self._changed = threading.Condition()  # guards the fields below
        self._links: dict[str, HostLink] = {}  # the latest of each living node, by its id
        self._failed_starts = Counter[str]()
        self._survey_error: Exception | None = None  # of the latest look for nodes
        self._is_running = False  # whether the constructor has returned
        self._closed = threading.Event()
        try:
            self._start_missing()
            self._wait_for_first_hosts()
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._keep_surveying, name="episode hosts", daemon=True).start()

    def ready(self) -> list[HostLink]:
        """The hosts that take episodes now. Raises UserError if there is none, and none will come."""
        with self._changed:
            links = list(self._links.values())
            if links and all(self._is_given_up(link) for link in links):
                raise UserError(links[0].describe_error())
            if self._survey_error and all(link.has_ended for link in links):
                raise UserError(f"All episode hosts are lost, and Ray starts none ({first_line(self._survey_error)}).")
            return [link for link in links if link.is_ready]

    def close(self) -> None:
        with self._changed:
            self._closed.set()
        with ThreadPoolExecutor(max(1, len(self._links))) as threads:
            list(threads.map(HostLink.close, self._links.values()))

    def _wait_for_first_hosts(self) -> None:
        with self._changed:
            links = self._links.values()
            while True:
                for link in links:
                    if isinstance(link.error, UserError):
                        raise UserError(link.describe_error())
                if all(link.has_started or link.has_ended for link in links):
                    break
                self._changed.wait()
            if links and not any(link.has_started for link in links):
                raise UserError(next(iter(links)).describe_error())
            self._is_running = True

    def _keep_surveying(self) -> None:
        while not self._closed.wait(SURVEY_SECONDS):
            try:
                self._start_missing()
                self._survey_error = None
            except Exception as error:  # Ray's head may be out of reach for a moment, and has many types of errors
                self._survey_error = error
                self._on_change()

    def _start_missing(self) -> None:
        nodes = [node for node in living_nodes() if node.cores]  # by convention, a node without CPUs runs no work
        with self._changed:
            if self._closed.is_set():
                return
            living = {node.id for node in nodes}
            self._links = {key: link for key, link in self._links.items() if key in living or not link.has_ended}
            for node in nodes:
                link = self._links.get(node.id)
                if link is None or (link.has_ended and not self._is_given_up(link)):
                    self._links[node.id] = HostLink(node, self._pickled_setup, self._on_messages, self._note_change)
        self._on_change()

    def _note_change(self, link: HostLink) -> None:
        with self._changed:
            if link.has_started:
                self._failed_starts[link.node.id] = 0
            else:
                self._failed_starts[link.node.id] += 1
            if link.has_started and link.has_ended:
                warn(f"The episodes on the node {link.node.address} were lost. They start again.")
            elif self._is_running and self._is_given_up(link):
                warn(f"{link.describe_error()} The run goes on without that node.")
            self._changed.notify_all()
        self._on_change()

    def _is_given_up(self, link: HostLink) -> bool:
        return self._failed_starts[link.node.id] >= MAX_FAILED_STARTS
