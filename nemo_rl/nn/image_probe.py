"""The sequence with images on which workers and engines check themselves against a model's plain forward."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nemo_rl.base.image import Images
from nemo_rl.nn.image_processor import ImageProcessor, made_up_images


@dataclass(frozen=True)
class ImageProbe:
    """Text, an image, text, another image, and more text."""

    tokens: list[int]
    images: Images
    inputs: dict[str, Any]  # what the model's plain forward takes for `tokens`, pixels included

    @classmethod
    def of(cls, processor: ImageProcessor) -> "ImageProbe":
        images = made_up_images()[: 2 if processor.takes_several_images else 1]
        image_inputs = tuple(processor.image_input(image, "The self-check") for image in images)
        inputs = processor.process(images, text=f"one two{'and'.join([processor.marker] * len(images))}are not six")
        inputs.pop("attention_mask", None)
        return cls(inputs["input_ids"][0].tolist(), image_inputs, inputs)

    def inputs_up_to(self, length: int) -> dict[str, Any]:
        """The `inputs` of only the first `length` tokens, which must include the images."""
        shape = self.inputs["input_ids"].shape
        return {
            name: value[:, :length] if isinstance(value, Tensor) and value.shape == shape else value
            for name, value in self.inputs.items()
        }
