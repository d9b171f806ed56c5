"""Keeping images' features in host memory, so that a tower whose weights have not changed encodes an image once."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

from torch import Tensor

from nemo_rl.base.image import ImageInput
from nemo_rl.nn.memory import host_bytes
from nemo_rl.nn.vision_tower import VisionTower

# A worker's or an engine's cache takes at most this share of the host's memory, and at most this many bytes.
HOST_MEMORY_SHARE = 1 / 32
MAX_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Features:
    """What a vision tower has computed for an image."""

    digest: str  # of the image
    tower: str  # the fingerprint of the tower's weights
    values: Tensor  # [placeholders, width], on the host


class FeatureCache:
    """Holds the latest features of each image, and drops the least recently used. Any thread may call it."""

    def __init__(self, max_bytes: int | None = None) -> None:
        self._free_bytes = max_bytes or min(MAX_BYTES, int(HOST_MEMORY_SHARE * host_bytes()[0]))
        self._by_digest: OrderedDict[str, Features] = OrderedDict()
        self._lock = threading.RLock()

    def add(self, features: Features) -> None:
        with self._lock:
            self.take(features.digest)
            self._by_digest[features.digest] = features
            self._free_bytes -= features.values.nbytes
            while self._free_bytes < 0:
                self.take(next(iter(self._by_digest)))

    def take(self, digest: str) -> Features | None:
        """Remove an image's features and return them, or return None if there are none."""
        with self._lock:
            features = self._by_digest.pop(digest, None)
            self._free_bytes += features.values.nbytes if features else 0
            return features

    def encode(self, tower: VisionTower, image: ImageInput) -> Features:
        """An image's features under this tower's weights, from the cache if it has them. Call it without gradients."""
        features = self.take(image.digest)
        if features is None or features.tower != tower.fingerprint:
            features = Features(image.digest, tower.fingerprint, tower.encode(image).cpu())
        self.add(features)
        return features
