"""The sequence with images on which workers and engines check themselves against a model's plain forward."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
from torch import Tensor

from nemo_rl.base.image import Image, Images
from nemo_rl.nn.image_processor import ImageProcessor

# They are not square, so that mixing up rows and columns shows. Narrow images also make few tiles.
_SIZES = ((224, 56), (56, 168))


@dataclass(frozen=True)
class ImageProbe:
    """Text, an image, text, another image, and more text."""

    tokens: list[int]
    images: Images
    inputs: dict[str, Any]  # what the model's plain forward takes for `tokens`, pixels included

    @classmethod
    def of(cls, processor: ImageProcessor) -> "ImageProbe":
        random = np.random.default_rng(0)
        pictures = [random.integers(0, 256, (height, width, 3), dtype=np.uint8) for width, height in _SIZES]
        images = [Image.from_pil(PIL.Image.fromarray(picture), "The self-check") for picture in pictures]
        image_inputs = tuple(processor.image_input(image, "The self-check") for image in images)
        inputs = processor.process(images, text=f"one two{processor.marker}and{processor.marker}are not six")
        inputs.pop("attention_mask", None)
        return cls(inputs["input_ids"][0].tolist(), image_inputs, inputs)

    def inputs_up_to(self, length: int) -> dict[str, Any]:
        """The `inputs` of only the first `length` tokens, which must include both images."""
        shape = self.inputs["input_ids"].shape
        return {
            name: value[:, :length] if isinstance(value, Tensor) and value.shape == shape else value
            for name, value in self.inputs.items()
        }
