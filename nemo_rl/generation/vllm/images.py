"""The images of `VllmEngine`.

vLLM builds no vision tower and runs no processor. It gets a prompt's expanded tokens and its images' digests, and asks
for an image's features when it schedules them. They come from the `VisionTower` that the trainer uses too. So no
placeholder is expanded twice, vLLM sees no pixels, and training can reuse the features.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from vllm import LLM
from vllm.inputs.engine import MultiModalInput

from nemo_rl.base.image import ImageInput, Images
from nemo_rl.compat import vllm_images
from nemo_rl.errors import UserError, first_line
from nemo_rl.generation.protocol import Request
from nemo_rl.nn.feature_cache import FeatureCache, Features
from nemo_rl.nn.image_probe import ImageProbe
from nemo_rl.nn.image_processor import ImageProcessor
from nemo_rl.nn.vision_tower import VisionTower


@dataclass
class _ImageInUse:
    """An image that running requests have."""

    image: ImageInput
    unreported: Features | None = None  # its features, until a completion has taken them to the trainer


class VllmImages:
    """Gives a started engine the features of its requests' images.

    A frozen tower is read from the model's files at the first image. A trained one comes with each refit.
    """

    def __init__(self, llm: LLM, processor: ImageProcessor, device: torch.device, dtype: torch.dtype) -> None:
        self._llm = llm
        self._processor = processor
        self._device = device
        self._dtype = dtype
        self._tower: VisionTower | None = None
        self._is_offloaded = False
        self._is_checked = False
        self._cache = FeatureCache()
        self._of_requests: dict[str, list[_ImageInUse]] = {}  # by request id
        self._in_use: WeakValueDictionary[str, _ImageInUse] = WeakValueDictionary()  # by digest
        self._longest_run: int | None = None
        vllm_images.supply_features(llm, self._features_of)

    def add_request(self, request_id: str, request: Request) -> MultiModalInput:
        """Hold a request's images until `end_request`, and return its prompt for vLLM."""
        if not self._is_checked:
            self._check()
        self._of_requests[request_id] = [
            self._in_use.setdefault(image.digest, _ImageInUse(image)) for image in request.images
        ]
        tokens = request.prompt.tolist()
        placed = self._place(tokens, request.images)
        if vllm_images.has_bidirectional_images(self._llm):
            for _, indices in placed:
                self._check_fits_attention(indices)
        return vllm_images.prompt_with_images(tokens, placed)

    def end_request(self, request_id: str) -> tuple[Features, ...]:
        """Let go of a request's images. Returns those of their features that no earlier request has returned."""
        features = []
        for in_use in self._of_requests.pop(request_id, ()):
            if in_use.unreported:
                features.append(in_use.unreported)
                in_use.unreported = None
        return tuple(features)

    def replace_tower(self, weights: Mapping[str, Tensor]) -> None:
        """Compute with these weights from now on. They have their names in the whole model."""
        if self._tower is None:
            self._tower = VisionTower(self._processor, self._device, self._dtype, weights.items())
        else:
            self._tower.load_weights(weights.items())
        self._is_offloaded = False
        self._llm.llm_engine.reset_encoder_cache()

    def offload(self) -> None:
        """Move the tower to the host until it is next used. vLLM's sleep frees only the memory that vLLM allocated."""
        if self._tower:
            for parameter in self._tower.parameters.values():
                parameter.data = parameter.data.cpu()
            self._is_offloaded = True

    def _loaded_tower(self) -> VisionTower:
        if self._tower is None:
            self._tower = VisionTower(self._processor, self._device, self._dtype)
        elif self._is_offloaded:
            self._tower.load_weights(self._tower.parameters.items())
            self._is_offloaded = False
        return self._tower

    def _features_of(self, digest: str) -> Tensor:
        in_use = self._in_use[digest]
        with torch.inference_mode(False), torch.no_grad():  # autograd refuses tensors from vLLM's inference mode
            in_use.unreported = self._cache.encode(self._loaded_tower(), in_use.image)
        return in_use.unreported.values.to(self._device)

    def _place(self, tokens: list[int], images: Images) -> vllm_images.PlacedImages:
        indices = (torch.tensor(tokens) == self._processor.placeholder_id).nonzero().flatten()
        return list(zip(images, indices.split([image.placeholders for image in images]), strict=True))

    @torch.no_grad()
    def _check(self) -> None:
        """Raise UserError unless vLLM's class of the model takes features, positions and attention as the model does."""
        if backend := vllm_images.backend_without_bidirectional_images(self._llm):
            self._refuse(f"its attention backend {backend} lacks the model's bidirectional attention within an image")
        tower = self._loaded_tower()
        probe = ImageProbe.of(self._processor)
        features = tower.encode(probe.images[0])
        try:
            found = vllm_images.positions(self._llm, probe.tokens, self._place(probe.tokens, probe.images))
        except Exception as error:  # a family that needs other inputs may raise anything
            self._refuse(first_line(error))
        if tower.has_3d_positions and (
            found is None or not torch.equal(found, tower.positions(np.array(probe.tokens), probe.images))
        ):
            self._refuse("it gives their tokens other positions")
        if features.shape[1] != vllm_images.feature_width(self._llm):
            self._refuse("its class of the model takes features in another form")
        self._longest_run = vllm_images.longest_bidirectional_run(self._llm)
        self._is_checked = True

    def _check_fits_attention(self, indices: Tensor) -> None:
        """Raise UserError unless vLLM can give an image with these placeholders bidirectional attention."""
        _, run_lengths = (indices - torch.arange(len(indices))).unique_consecutive(return_counts=True)
        if self._longest_run and run_lengths.max() > self._longest_run:
            self._refuse("an image has more tokens than the sliding window, so vLLM would attend to it causally")
        span = int(indices[-1] - indices[0]) + 1
        if span > self._llm.llm_engine.vllm_config.scheduler_config.max_num_batched_tokens:
            raise UserError(
                f"vLLM must compute an image of {span} tokens in one step. Set {self._processor.section}.generation."
                f"vllm_kwargs.max_num_batched_tokens to {span} or more."
            )

    def _refuse(self, reason: str) -> NoReturn:
        section = self._processor.section
        raise UserError(
            f"vLLM cannot sample from {section}.model_name={self._processor.name} with images exactly ({reason}). "
            f"Set {section}.generation.backend=transformers."
        )
