"""A worker's vision towers: that of its current weights, and that of the starting ones. Both load at first use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.nn import memory, pretrained
from nemo_rl.nn.feature_cache import FeatureCache, Features
from nemo_rl.nn.image_processor import ImageProcessor
from nemo_rl.nn.vision_tower import NamedTensors, VisionTower
from nemo_rl.packing.images import ImageWork
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.pass_images import PassImages

# A trained tower's activations may take this share of the device's memory, from a pass's start to its end.
ACTIVATION_SHARE = 1 / 8


@dataclass(frozen=True)
class ImageShare:
    """What the driver sends one rank about the images of a pass."""

    work: ImageWork
    sampled: list[Features]  # what the engines have computed, of the images that this rank is to encode


class WorkerVision:
    """All ranks must make the same calls, because reading a sharded tower takes collectives.

    Args:
        config: The model's config section.
        device: The worker's device.
        dtype: The compute dtype.
        current_weights: Gives the tower's weights as the worker's model has them, or None if the model has no tower.

    Attributes:
        images: Those of the pass that is under way, if it has any.
    """

    def __init__(
        self,
        config: PolicyConfig,
        device: torch.device,
        dtype: torch.dtype,
        current_weights: Callable[[], NamedTensors | None],
    ) -> None:
        self.images: PassImages | None = None
        self._config = config
        self._device = device
        self._dtype = dtype
        self._current_weights = current_weights
        self._tower: VisionTower | None = None
        self._starting_tower: VisionTower | None = None
        self._is_stale = False
        self._caches: dict[bool, FeatureCache] = {}  # by whether it is for a starting tower that differs

    def tower(self) -> VisionTower:
        """The tower with the model's current weights."""
        config = self._config
        if self._tower is None:
            model_config = pretrained.load_config(config.model_name, config.section)
            processor = ImageProcessor(config.model_name, model_config, config.processor_kwargs, config.section)
            self._tower = VisionTower(processor, self._device, self._dtype, self._current_weights())
        elif self._is_stale and (weights := self._current_weights()) is not None:
            self._tower.load_weights(weights)
        self._is_stale = False
        return self._tower

    def notice_changed_weights(self) -> None:
        self._is_stale = True
        if self._starting_tower is self._tower:
            self._starting_tower = None

    def start_pass(self, share: ImageShare, reference: bool, training: bool) -> None:
        """Set `images`. With `reference`, the features are those of the starting weights."""
        self.images = None
        tower = self._reference_tower() if reference else self.tower()
        for features in share.sampled:
            self._cache(of_starting_tower=False).add(features)
        cache = self._cache(tower is not self._tower)
        self.images = PassImages(tower, share.work, cache, self.activation_bytes(training))

    def activation_bytes(self, training: bool) -> int | None:
        """How many bytes of the tower's activations a pass may keep. None if the tower gets no gradient in it."""
        if not (training and self._config.train_vision_tower):
            return None
        keeps_none = self._config.dtensor_cfg.activation_checkpointing
        return 0 if keeps_none else int(ACTIVATION_SHARE * memory.total_bytes(self._device))

    @contextmanager
    def ending_pass(self) -> Iterator[None]:
        """The block of a pass, after which its images are dropped."""
        try:
            yield
        finally:
            self.images = None

    def tensors(self) -> list[Tensor]:
        """The towers' weights, for offloading."""
        towers = dict.fromkeys(filter(None, (self._tower, self._starting_tower)))
        return [parameter for tower in towers for parameter in tower.parameters.values()]

    def _cache(self, of_starting_tower: bool) -> FeatureCache:
        if of_starting_tower not in self._caches:
            self._caches[of_starting_tower] = FeatureCache()
        return self._caches[of_starting_tower]

    def _reference_tower(self) -> VisionTower:
        current = self.tower()
        if self._starting_tower is None:
            starting = VisionTower(current.processor, self._device, self._dtype)
            starting.copy_format_of(current)
            # A frozen tower differs from the starting one only if a checkpoint has brought other weights.
            is_same = starting.fingerprint == current.fingerprint and not self._config.train_vision_tower
            self._starting_tower = current if is_same else starting
        return self._starting_tower
