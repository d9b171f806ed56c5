"""Checking that a job's other models, such as a teacher, can read the policy's sequences if the rows have images."""

from collections.abc import Iterable, Mapping

import PIL.Image

from nemo_rl.base.image import Image
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.data.cache import Summary
from nemo_rl.errors import UserError


def check_read_images_alike(models: Mapping[str, ModelInfo], summaries: Iterable[Summary]) -> None:
    """Refuse a model that takes no images, or that makes other tokens of an image than the policy does."""
    ours = models["policy"].encoder.image_processor
    sizes = sorted({(width, height) for summary in summaries for width, height in summary.extreme_image_sizes})
    if ours is None or not sizes:
        return
    for model in models.values():
        theirs = model.encoder.image_processor
        if theirs is ours:
            continue
        key = f"{model.section}.model_name={model.name}"
        if theirs is None:
            raise UserError(f"The data has images, but {key} reads only text. Choose a model of the policy's family.")
        for size in sizes:
            image = Image.from_pil(PIL.Image.new("RGB", size), "An image")
            expected, found = ours.image_input(image), theirs.image_input(image)
            is_alike = (found.placeholder_id, found.grid) == (expected.placeholder_id, expected.grid)
            if not is_alike or theirs.expansion(image) != ours.expansion(image):
                raise UserError(
                    f"{key} makes other tokens of an image than the policy, so it cannot read the policy's sequences: "
                    f"{size[0]} by {size[1]} pixels take {found.placeholders} placeholders, and "
                    f"{expected.placeholders} in the policy. Choose a model with the same processor, or make the two "
                    "agree with policy.processor_kwargs, which applies to both."
                )
