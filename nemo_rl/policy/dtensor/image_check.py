"""The DTensor worker's check that it reads images as the model's plain forward does. It runs before the first image.

The plain forward gets pixels. The worker gives the model features instead, with positions that it has computed itself,
and replaces its attention. The check compares the two on float32 copies of the first layers. It also finds out how the
tokens of an image attend to each other, which a model's config does not say.
"""

import gc
from dataclasses import dataclass, replace
from typing import get_args

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.compat.fsdp import abandon_pass
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import pretrained
from nemo_rl.nn.feature_cache import FeatureCache
from nemo_rl.nn.image_probe import ImageProbe
from nemo_rl.nn.image_processor import ImageProcessor
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.nn.vision_tower import VisionTower
from nemo_rl.packing.images import plan_images
from nemo_rl.packing.layout import lay_out
from nemo_rl.packing.plan import Fixed, FlopsModel, Mode, Packed, plan
from nemo_rl.policy.dtensor.loader import PretrainedLoader
from nemo_rl.policy.dtensor.operators import ImageAttention
from nemo_rl.policy.dtensor.packed_model import MicrobatchImages, PackedModel
from nemo_rl.policy.dtensor.self_check import Verdict, judge_error
from nemo_rl.policy.dtensor.sharding import reshard
from nemo_rl.policy.pass_images import PassImages
from nemo_rl.policy.probe import without_slow_kernel_warning


@dataclass(frozen=True)
class ImageVerdict:
    attention: ImageAttention = "causal"
    cannot_pack: str | None = None  # why sequences with images must be padded


@torch.no_grad()
@without_slow_kernel_warning()
def check_images(loader: PretrainedLoader, tower: VisionTower, verdict: Verdict) -> ImageVerdict:
    """Find the fastest way to read images that agrees with the plain forward, or raise UserError if none does.

    All ranks must call it. `tower` learns the form of its features here. `verdict` is that of the check on text.
    """
    config = loader.config
    parallel = config.parallelism
    processor = tower.processor
    probe = ImageProbe.of(processor)
    try:
        model = loader.reading_pixels().load(
            torch.float32, trainable=False, model_parallel=False, fp8=False, first_layers_only=True
        )
        starting_tower = VisionTower(processor, tower.device, torch.float32)
        expected = _plain_logprobs(model, probe, starting_tower)
        [work] = plan_images([probe.images], cached_on={})
        images = PassImages(starting_tower, work, FeatureCache())
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a family that needs other inputs may raise anything
        raise _refusal(processor, first_line(error)) from error
    tower.copy_format_of(starting_tower)
    if parallel.tensor > 1 or pretrained.leaves_towers_out(processor.config):
        del model
        gc.collect()  # FSDP's modules hold reference cycles
        model = loader.load(torch.float32, trainable=False, fp8=False, first_layers_only=True)

    # A sequence of text comes first, so that the images' rows are not their positions.
    sequences = [[5, 6, 7], probe.tokens]
    batch = Batch.from_sequences(sequences, [[True] * len(sequence) for sequence in sequences])
    batch = replace(batch, images=((), probe.images))

    def mismatch(mode: Mode, attention: ImageAttention) -> str | None:
        return _find_mismatch(model, batch, mode, MicrobatchImages(images, batch, attention), verdict, expected)

    reasons = []
    if verdict.can_pack:
        packed = Packed(len(batch.tokens) + parallel.tensor, parallel.tensor, share_prefixes=False)
        for attention in get_args(ImageAttention.__value__):
            reasons.append(mismatch(packed, attention))
            if reasons[-1] is None:
                return ImageVerdict(attention)
    if reason := mismatch(Fixed(len(batch), parallel.tensor), "causal"):
        if parallel.tensor > 1:
            raise UserError(
                f"This model reads images differently under tensor parallelism ({reason}). "
                f"Set {config.parallel_keys['tensor']}=1."
            )
        raise _refusal(processor, reason)
    if parallel.context > 1:
        raise UserError(
            f"Context parallelism needs a model that packs, and this one cannot be packed with images ({reasons[0]}). "
            f"Set {config.parallel_keys['context']}=1."
        )
    return ImageVerdict(cannot_pack=reasons[0] if reasons else None)


def _plain_logprobs(model: PackedModel, probe: ImageProbe, tower: VisionTower) -> Tensor:
    """The logprob of each token of the probe but the first, placeholders included."""
    batch = Batch.from_sequences([probe.tokens], [[True] * len(probe.tokens)])
    [microbatch] = plan(batch, Fixed(rows=1), FlopsModel()).microbatches
    inputs = tower.on_device(probe.inputs_up_to(len(probe.tokens) - 1))
    logprobs = model(lay_out(batch, microbatch), OutputSpec(), chunked_head=False, plain_inputs=inputs)["logprobs"]
    reshard(model)
    return logprobs


def _find_mismatch(
    model: PackedModel, batch: Batch, mode: Mode, images: MicrobatchImages, verdict: Verdict, expected: Tensor
) -> str | None:
    """Run the batch as one microbatch. Return why its last sequence's logprobs are wrong, or None if they are right."""
    [microbatch] = plan(batch, mode, FlopsModel()).microbatches
    try:
        outputs = model(lay_out(batch, microbatch), OutputSpec(), verdict.chunked_head, images=images)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # model code that cannot take this path may raise anything
        abandon_pass(model)
        return first_line(failure)
    finally:
        reshard(model)
    error = (outputs["logprobs"][-len(expected) :] - expected).norm() / expected.norm()
    return judge_error(error, torch.float32)


def _refusal(processor: ImageProcessor, reason: str) -> UserError:
    return UserError(
        f"{processor.section}.model_name={processor.name} cannot be trained on images exactly ({reason}). "
        "docs/reference/images.md lists the families that can."
    )
