"""The transformers engine's check that its decoder reads images as the model's plain forward does."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_rl.errors import UserError, first_line
from nemo_rl.generation.decoder import Decoder, difference
from nemo_rl.generation.prompt_images import PromptImages
from nemo_rl.nn.image_probe import ImageProbe
from nemo_rl.nn.towers import vision_weights


def check_images(model: Any, decoder: Decoder[Any], images: PromptImages) -> None:
    """Raise UserError unless prefilling a prompt with images, and decoding on from it, gives the right logits."""
    processor = images.processor
    probe = ImageProbe.of(processor)
    tokens, held = images.as_image_tokens(np.array(probe.tokens), probe.images)
    try:
        for image in held:
            images.encode(image)
        expected = _plain_logits(model, probe, torch.from_numpy(tokens)[None].to(model.device), images)
        state = decoder.prefill([tokens[:-1].tolist()])
        fault = difference(decoder.extend(state, [(0, int(tokens[-1]))]).logits, expected, model.dtype)
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a family that needs other inputs may raise anything
        fault = first_line(error)
    if fault:
        raise UserError(
            f"The transformers engine cannot sample from {processor.section}.model_name={processor.name} with images "
            f"exactly ({fault}). docs/reference/images.md lists the families that it can."
        )


def _plain_logits(model: Any, probe: ImageProbe, tokens: Tensor, images: PromptImages) -> Tensor:
    """The next token's logits from one forward without a cache. A model that has its tower reads the pixels itself."""
    if vision_weights(model):
        return model(**images.tower.on_device(probe.inputs), use_cache=False, logits_to_keep=1).logits[:, -1]
    with images.feeding(tokens, uncached=slice(None)) as inputs:
        return model(**inputs, use_cache=False, logits_to_keep=1).logits[:, -1]
