"""A model's own processor, which decides how many tokens an image takes and turns it into the vision tower's input.

The driver uses it to put images into sequences, and workers and engines to get their pixels. No family is named here.
"""

import hashlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import PIL.Image
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig

from nemo_rl.base.image import Image, ImageInput
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn.towers import has_towers

# The settings that name a token which a processor or a model replaces by an image, a video or a sound.
_PLACEHOLDER_SETTINGS = ("image_token_id", "boi_token_id", "video_token_id", "audio_token_id")
_REMEMBERED_SIZES = 4096


def takes_images(config: PreTrainedConfig) -> bool:
    """Whether the model reads images at placeholder tokens, and can be given the tower's features for them."""
    if not has_towers(config) or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    model_class: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    takes_features = "mm_encoder_outputs" in inspect.signature(model_class.forward).parameters
    return takes_features and getattr(config, "image_token_id", None) in placeholder_ids(config)


def placeholder_ids(config: PreTrainedConfig) -> tuple[int, ...]:
    """The tokens that stand for images, videos or sounds. A model must never sample one, and text never spells one."""
    if not has_towers(config):
        return ()
    ids = {getattr(config, name, None) for name in _PLACEHOLDER_SETTINGS}
    vocabulary = config.get_text_config().vocab_size
    return tuple(sorted(token for token in ids if isinstance(token, int) and 0 <= token < vocabulary))


def made_up_images() -> list[Image]:
    """Two images of noise for checks. They are narrow, so they make few tiles, and rows and columns differ."""
    random = np.random.default_rng(0)
    pixels = [random.integers(0, 256, (height, width, 3), dtype=np.uint8) for height, width in ((56, 224), (168, 56))]
    return [Image.from_pil(PIL.Image.fromarray(values), "A made-up image") for values in pixels]


@dataclass(frozen=True)
class _Expansion:
    """What the processor makes of any image of one size."""

    text: str
    image_input: ImageInput


class ImageProcessor:
    """The processor of a model that `takes_images`. It loads at its first use, so a run on text pays nothing for it.

    Args:
        name: The model's folder, or its id on the hub.
        config: The model's transformers config.
        options: The model's `processor_kwargs`.
        section: The model's config section, from which error messages build their keys.
    """

    def __init__(
        self, name: str, config: PreTrainedConfig, options: Mapping[str, Any] | None = None, section: str = "policy"
    ) -> None:
        self.name = name
        self.config = config
        self.options = dict(options or {})
        self.section = section
        self.placeholder_id: int = config.image_token_id
        self._expansions: dict[tuple[int, int], _Expansion] = {}  # by the image's size

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.config, self.options, self.section)

    @property
    def marker(self) -> str:
        """The token that a chat template writes for an image, and that the processor expands."""
        return str(self._processor.image_token)

    @cached_property
    def identity(self) -> str:
        """A hash of the settings. Two processors with the same give every image the same tokens."""
        settings = (self._processor.to_json_string(), sorted(self.options.items()), self.placeholder_id)
        return hashlib.sha256(repr(settings).encode()).hexdigest()[:16]

    def expansion(self, image: Image, origin: str = "An image") -> str:
        """The text that replaces an image's marker: its placeholders, and any tokens around and between them."""
        return self._expand(image, origin).text

    def image_input(self, image: Image, origin: str = "An image") -> ImageInput:
        """Describe an image for this model. Raises a `UserError` that begins with `origin` if the processor fails."""
        return replace(self._expand(image, origin).image_input, image=image)

    @cached_property
    def takes_several_images(self) -> bool:
        """Whether an image takes the same tokens beside another as alone. LLaVA-OneVision tiles only a lone image."""
        images = made_up_images()
        together = (self.process(images)["input_ids"] == self.placeholder_id).sum()
        return int(together) == sum(self.image_input(image).placeholders for image in images)

    def process(self, images: list[Image], text: str | None = None) -> dict[str, Any]:
        """The model's inputs for one sequence, as tensors by name. `text` has a marker for each image."""
        text = self.marker * len(images) if text is None else text
        return dict(self._call(images, text, return_tensors="pt"))

    def _expand(self, image: Image, origin: str) -> _Expansion:
        if image.size in self._expansions:
            return self._expansions[image.size]
        marker = self.marker
        try:
            inputs = self._call([image], marker, return_text_replacement_offsets=True)
            [[replacement]] = inputs["text_replacement_offsets"]
        except UserError:
            raise
        except Exception as error:  # each processor raises different exceptions
            width, height = image.size
            raise UserError(
                f"{origin}: the {self.section}'s processor fails on an image of {width} by {height} pixels "
                f"({first_line(error)}). Check the image and {self.section}.processor_kwargs."
            ) from error
        grids = inputs.get("image_grid_thw")
        placeholders = sum(int(token) == self.placeholder_id for token in inputs["input_ids"][0])
        image_input = ImageInput(
            image=image.without_file(),
            placeholder_id=self.placeholder_id,
            placeholders=placeholders,
            patches=self._count_patches(inputs) or placeholders,
            grid=None if grids is None else tuple(map(int, grids[0])),
            processor=self.identity,
        )
        if len(self._expansions) >= _REMEMBERED_SIZES:
            self._expansions.clear()
        self._expansions[image.size] = _Expansion(replacement["replacement"], image_input)
        return self._expansions[image.size]

    def _call(self, images: list[Image], text: str, **settings: Any) -> Any:
        pictures = [image.open() for image in images]
        return self._processor(images=[pictures], text=[text], add_special_tokens=False, **self.options, **settings)

    def _count_patches(self, inputs: Mapping[str, Any]) -> int:
        """How many patches the pixels have, or 0 if the config does not tell."""
        if "image_grid_thw" in inputs:
            return prod(map(int, inputs["image_grid_thw"][0]))
        patch_size = getattr(getattr(self.config, "vision_config", None), "patch_size", None)
        if not isinstance(patch_size, int) or "pixel_values" not in inputs:
            return 0
        return sum(prod(tensor.shape) for tensor in inputs["pixel_values"]) // (3 * patch_size**2)

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoProcessor  # slow to import

        key = f"{self.section}.model_name={self.name}"
        try:
            processor: Any = AutoProcessor.from_pretrained(self.name, trust_remote_code=False)
        except Exception as error:  # a missing file, a missing package, or a tokenizer without the image's tokens
            raise UserError(
                f"Images need the processor of {key}, which does not load ({first_line(error)})."
            ) from error
        if not hasattr(processor, "image_processor") or not getattr(processor, "image_token", None):
            raise UserError(f"{key} has no processor for images. Its folder needs the published processor files.")
        known = processor.image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors", "device"}
        for option in self.options.keys() - known:  # transformers would only log a warning
            raise UserError(
                f"{self.section}.processor_kwargs.{option} would be ignored: the model's image processor has no such "
                f"setting. It has {', '.join(sorted(known))}."
            )
        return processor
