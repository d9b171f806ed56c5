"""The transformers engine's images.

Inside the engine, each placeholder of a prompt is replaced by an *image token*: an id above any vocabulary that names
one row of one image's features. So whatever compares tokens, to share a row, a prefix or a cached turn, also tells
images apart. The decoders turn image tokens into the model's inputs here.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl.base.image import ImageInput, Images
from nemo_rl.generation.protocol import Request
from nemo_rl.nn.feature_cache import FeatureCache, Features
from nemo_rl.nn.image_processor import ImageProcessor
from nemo_rl.nn.towers import vision_parameters
from nemo_rl.nn.vision_tower import NamedTensors, VisionTower, token_types

# An image token is its image's number, counted from 1, times this, plus its row.
FIRST_IMAGE_TOKEN = 2**24
# An image that comes again after this many others gets a new number, so its cached turns are not found.
_REMEMBERED_NUMBERS = 2**14


class PromptImages:
    """Numbers the images of requests, and computes their features. The tower loads with the first image."""

    def __init__(self, model: Any, processor: ImageProcessor) -> None:
        self.processor = processor
        self._model = model
        self._cache = FeatureCache()
        self._new_numbers = count(1)
        self._numbers: OrderedDict[str, int] = OrderedDict()  # by digest
        self._in_use: WeakValueDictionary[int, ImageInput] = WeakValueDictionary()  # by number; requests hold them
        self._tower: VisionTower | None = None

    @property
    def tower(self) -> VisionTower:
        if self._tower is None:
            self._tower = VisionTower(self.processor, self._model.device, self._model.dtype, self._vision_weights())
        return self._tower

    def notice_changed_weights(self) -> None:
        """Go on with the model's weights as a refit has left them. If the tower is unchanged, its features are kept."""
        if self._tower and (weights := self._vision_weights()) is not None:
            self._tower.load_weights(weights)

    def with_image_tokens(self, request: Request) -> Request:
        """The request as the engine runs it. Its image tokens can be read for as long as the result exists."""
        prompt, images = self.as_image_tokens(request.prompt, request.images)
        return replace(request, prompt=prompt, images=images)

    def as_image_tokens(self, tokens: NDArray[Any], images: Images) -> tuple[NDArray[Any], Images]:
        """Replace a sequence's placeholders. The images that this returns keep the result readable."""
        tokens = tokens.astype(np.int64)
        held = []
        image_tokens = []
        for image in images:
            number = self._numbers.pop(image.digest, None) or next(self._new_numbers)
            self._numbers[image.digest] = number
            held.append(self._in_use.setdefault(number, image))
            image_tokens.append(number * FIRST_IMAGE_TOKEN + np.arange(image.placeholders))
        while len(self._numbers) > _REMEMBERED_NUMBERS:
            self._numbers.popitem(last=False)
        if images:
            tokens[tokens == self.processor.placeholder_id] = np.concatenate(image_tokens)
        return tokens, tuple(held)

    def encode(self, image: ImageInput) -> Features:
        return self._cache.encode(self.tower, image)

    def plain_ids(self, tokens: Tensor) -> Tensor:
        """The tokens with placeholders in place of image tokens."""
        return tokens.masked_fill(tokens >= FIRST_IMAGE_TOKEN, self.processor.placeholder_id)

    def features(self, tokens: Tensor) -> Tensor:
        """A row of features for each image token among `tokens`, in order, on the model's device."""
        image_tokens = tokens[tokens >= FIRST_IMAGE_TOKEN].cpu()
        numbers, counts = (image_tokens // FIRST_IMAGE_TOKEN).unique_consecutive(return_counts=True)
        rows_by_image = (image_tokens % FIRST_IMAGE_TOKEN).split(counts.tolist())
        features = [torch.empty(0, dtype=self._model.dtype)]
        for number, rows in zip(numbers.tolist(), rows_by_image, strict=True):
            features.append(self.encode(self._in_use[number]).values[rows])
        return torch.cat(features).to(self._model.device)

    @contextmanager
    def feeding(self, tokens: Tensor, uncached: slice) -> Iterator[dict[str, Any]]:
        """The block in which to run the model's forward. It gives the arguments that images add or change.

        Args:
            tokens: [rows, width], with -1 as padding on the left.
            uncached: The columns that the forward computes.
        """
        is_image = tokens >= FIRST_IMAGE_TOKEN
        if self._tower is None or not is_image.any():
            yield {}
            return
        features = self.features(tokens[:, uncached])
        with self._tower.feeding(self._model, is_image[:, uncached], features) as inputs:
            inputs["input_ids"] = self.plain_ids(tokens[:, uncached]).clamp(min=0)
            if self._tower.has_3d_positions:
                positions = torch.stack([self._positions(row) for row in tokens.cpu()], 1)
                inputs["position_ids"] = positions[..., uncached].to(tokens.device)
            if len(features):
                inputs |= token_types(self._model, is_image)
            yield inputs

    def _positions(self, row: Tensor) -> Tensor:
        """[axes, width]: the 3-D positions of a padded row."""
        tokens = row[row >= 0]
        first_tokens = tokens[(tokens >= FIRST_IMAGE_TOKEN) & (tokens % FIRST_IMAGE_TOKEN == 0)]
        images = tuple(self._in_use[number] for number in (first_tokens // FIRST_IMAGE_TOKEN).tolist())
        positions = self.tower.positions(self.plain_ids(tokens).numpy(), images)
        return torch.nn.functional.pad(positions, (len(row) - len(tokens), 0))

    def _vision_weights(self) -> NamedTensors | None:
        return list(vision_parameters(self._model).items()) or None
