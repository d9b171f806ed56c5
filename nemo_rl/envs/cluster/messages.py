"""What the driver and an episode host tell each other. `episode` is a number that the driver gives to each attempt."""

import io
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakValueDictionary

from nemo_rl.base.image import Image
from nemo_rl.data.problems import Problem
from nemo_rl.envs.builder import EnvironmentSpec
from nemo_rl.generation.protocol import Completion, Request
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts.episode import Episode


@dataclass(frozen=True)
class HostSetup:
    """To a new host: the environments to build."""

    specs: Sequence[EnvironmentSpec]
    snapshots: Sequence[Mapping[str, bytes]]  # for each spec, the user's source files as the driver has read them
    variables: Mapping[str, str]  # the driver's values of `env.pass_variables`
    working_folder: str  # the driver's


@dataclass(frozen=True)
class Play:
    """To a host: start an episode. The last four fields are those of its `TokenCompleter`."""

    episode: int
    environment: int  # an index into `HostSetup.specs`
    problem: Problem
    sampling: Sampling
    group_seed: int
    number: int
    group_size: int


@dataclass(frozen=True)
class Cancel:
    """To a host: end an episode at once, and send no result."""

    episode: int


@dataclass(frozen=True)
class SampleTurn:
    """To the driver: have the model sample a turn."""

    episode: int
    request_id: int
    request: Request


@dataclass(frozen=True)
class TurnSampled:
    """To a host: the answer to a `SampleTurn`."""

    request_id: int
    completion: Completion


@dataclass(frozen=True)
class Finished:
    """To the driver: the episode, or an error that ends the run."""

    episode: int
    result: Episode | Exception


def take_all[T](queue: SimpleQueue[T], timeout_seconds: float | None = None) -> list[T]:
    """Wait for a message, and take all that are there. Messages travel in batches, since a call to Ray is costly."""
    batch = []
    try:
        batch.append(queue.get(timeout=timeout_seconds))
        while True:
            batch.append(queue.get_nowait())
    except Empty:
        return batch


def read_from_host(message: bytes) -> SampleTurn | Finished:
    """Unpickle a message in the driver, which keeps one object for each image however many episodes have it."""
    return _ImageSharingUnpickler(io.BytesIO(message)).load()


_images = WeakValueDictionary[str, Image]()  # by digest


def _shared_image(digest: str, size: tuple[int, int], path: str | None, data: bytes | None, checksum: str) -> Image:
    # An image with a path is from the driver's data, so the driver can read the file again.
    return _images.setdefault(digest, Image(digest, size, path, None if path else data, checksum))


class _ImageSharingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return _shared_image if found is Image else found
