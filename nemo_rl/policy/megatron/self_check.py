"""The Megatron worker's checks that its model computes the same logprobs as transformers' model.

The check on text runs at the start. It catches a wrong weight mapping, and a config key that the family ignores. The
check on images runs before the first image. It catches a model that uses features, positions or attention in another
way than the worker does. No rank could hold a large model twice, so both compare two copies of a `Miniature`.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nemo_rl.base.upload import upload
from nemo_rl.batch import Batch
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import memory
from nemo_rl.nn.feature_cache import FeatureCache
from nemo_rl.nn.image_probe import ImageProbe
from nemo_rl.nn.towers import towers
from nemo_rl.nn.vision_tower import VisionTower
from nemo_rl.packing.images import plan_images
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.data_shard import DataShard
from nemo_rl.policy.megatron.families import unsupported
from nemo_rl.policy.megatron.miniature import Miniature
from nemo_rl.policy.megatron.weights import Weights
from nemo_rl.policy.pass_images import PassImages
from nemo_rl.policy.probe import TOLERANCE, probe_batch, without_slow_kernel_warning


def check(source: Weights, config: PolicyConfig, data_shard: DataShard, device: torch.device) -> None:
    """Raise UserError if the two copies differ on text. All ranks must call it, and all raise alike."""
    miniature = Miniature(source, config.parallelism)
    probe = probe_batch(miniature.config.vocab_size)
    actual = miniature.megatron_logprobs(probe, config, data_shard, device)
    expected = transformers_logprobs(miniature, probe) if dist.get_rank() == 0 else None
    _compare(actual, expected, "its logprobs", config.section)
    memory.release(device)


@torch.no_grad()
def check_images(source: Weights, config: PolicyConfig, data_shard: DataShard, tower: VisionTower) -> None:
    """Raise UserError if the two copies differ on images. transformers' copy gets pixels, and Megatron's features.

    All ranks must call it. `tower` learns the form of its features here.
    """
    probe = ImageProbe.of(tower.processor)
    try:
        starting_tower = VisionTower(tower.processor, tower.device, torch.float32)
        [work] = plan_images([probe.images], cached_on={})
        images = PassImages(starting_tower, work, FeatureCache())
        vectors, remainder = divmod(starting_tower.width, source.config.hidden_size)
        if remainder:
            raise ValueError(f"its tower gives {starting_tower.width} values for a token")
        # The miniature needs each layer after which deepstack features are added.
        miniature = Miniature(source, config.parallelism, first_layers=max(1, vectors - 1))
        expected = _logprobs_from_pixels(miniature, probe, starting_tower) if dist.get_rank() == 0 else None
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a family that needs other inputs may raise anything
        raise unsupported(f"a check on images fails ({first_line(error)})", config.section) from error
    tower.copy_format_of(starting_tower)

    # A sequence of text comes first, so that the images' rows are not their positions.
    text = [token for token in (5, 6, 7) if token != tower.processor.placeholder_id]
    batch = Batch.from_sequences([text, probe.tokens], [[False] * len(text), [True] * len(probe.tokens)])
    batch = replace(batch, images=((), probe.images))
    actual = miniature.megatron_logprobs(batch, config, data_shard, tower.device, images)
    _compare(actual, expected, "its logprobs with images", config.section)


@torch.no_grad()
@without_slow_kernel_warning()
def transformers_logprobs(miniature: Miniature, probe: Batch) -> Tensor:
    """The probe's logprobs from transformers' plain forward, on the host, one sequence at a time."""
    model = miniature.transformers_model()
    logprobs = []
    for tokens in probe.tokens.split(probe.offsets.diff().tolist()):
        logits = model(input_ids=tokens[None, :-1], use_cache=False).logits[0]
        logprobs.append(logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0])
    return torch.cat(logprobs)


@without_slow_kernel_warning()
def _logprobs_from_pixels(miniature: Miniature, probe: ImageProbe, tower: VisionTower) -> Tensor:
    """The logprob of each token of the probe but the first, placeholders included, from the plain forward.

    The model's towers share the weights of `tower`, and run on its device, as they would under a `device_map`.
    """
    model = miniature.transformers_model(whole=True)
    model.load_state_dict(tower.parameters, strict=False, assign=True)
    for module in towers(model):
        _run_on(module.to(tower.device), tower.device)
    _run_on(model.get_decoder(), torch.device("cpu"))
    logits = model(**probe.inputs, use_cache=False).logits[0, :-1]
    targets = torch.tensor(probe.tokens[1:]) % miniature.config.vocab_size
    return logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]


def _run_on(module: nn.Module, device: torch.device) -> None:
    """Make a module move its arguments to the device that it is on."""

    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    def move_arguments(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}

    module.register_forward_pre_hook(move_arguments, with_kwargs=True)


def _compare(actual: Tensor, expected: Tensor | None, subject: str, section: str) -> None:
    """Raise UserError on all ranks if any rank's logprobs differ from `expected`, which only rank 0 has."""
    expected = upload(torch.zeros(len(actual)) if expected is None else expected, actual.device)
    dist.broadcast(expected, 0)
    error = ((actual - expected).norm() / expected.norm()).nan_to_num(torch.inf)
    dist.all_reduce(error, dist.ReduceOp.MAX)
    if not error <= TOLERANCE[torch.float32]:
        reason = f"in a check of its first layers, {subject} differ from transformers' by a relative {error:.1e}"
        raise unsupported(reason, section)
