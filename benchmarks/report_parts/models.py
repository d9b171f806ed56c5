"""The models with random weights that the parts use, and the sessions that run them."""

import shutil
import string
import tempfile
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar
from worker import model_config, save_random_model

import nemo_rl
from nemo_rl.nn import flash, memory, pretrained
from nemo_rl.nn.device import local_device
from report_parts.hardware import gib
from report_parts.section import Context, Skipped


def save_tokenizer(folder: Path, with_end: bool) -> None:
    """Write a tokenizer with a token for each digit and for "=". Without an end token, no completion stops early."""
    vocabulary = {token: index for index, token in enumerate([*string.digits, "=", "<pad>", "<end>"])}
    backend = Tokenizer(models.BPE(vocabulary, merges=[]))
    backend.decoder = decoders.Fuse()
    end = "<end>" if with_end else None
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token=end).save_pretrained(folder)


def count_weights(shape: str) -> int:
    return sum(parameter.numel() for parameter in pretrained.meta_model(model_config(shape)).parameters())


def random_model(context: Context, shape: str) -> str:
    """The folder of a model of this shape. The first part that asks writes it, and later parts get the same weights."""
    folder = context.folder / shape
    if folder.exists():
        return str(folder)
    size = torch.bfloat16.itemsize * count_weights(shape)
    free = shutil.disk_usage(context.folder).free
    if size > free:
        raise Skipped(f"Its weights take {gib(size)}, and the temporary folder has {gib(free)} free. Set TMPDIR.")
    disable_progress_bar()
    torch.manual_seed(0)
    unfinished = Path(tempfile.mkdtemp(dir=context.folder))  # a part may be killed as it writes
    save_random_model(shape, str(unfinished))
    save_tokenizer(unfinished, with_end=False)
    unfinished.rename(folder)
    memory.release(local_device())
    return str(folder)


def start_policy(folder: str, settings: dict[str, Any]) -> nemo_rl.Model:
    """Start a model in this process, in bfloat16. `settings` are further keys of the config's `policy` section."""
    policy = {"model_name": folder, "precision": "bfloat16", "generation.backend": "transformers", **settings}
    config = {f"policy.{key}": value for key, value in policy.items()}
    return nemo_rl.connect({**config, "cluster.runtime": "local"}).policy


def describe_kernels(policy: nemo_rl.Model) -> str:
    """What a model's worker computes with. It has logged a warning for any kernel that failed its check."""
    [worker] = policy.driver.workers.apply(lambda worker: worker)
    operators = "fused kernels" if worker.kernels.are_fused else "plain torch operators"
    query = torch.empty(1, 1, pretrained.head_dim(policy.info.config), device=worker.device, dtype=worker.dtype)
    if not policy.driver.capabilities.can_pack:
        attention = "transformers' attention on padded batches"
    elif not flash.supports(query, value=query, soft_cap=None, has_sinks=False):
        attention = "SDPA"
    elif flash.version() > 2:
        attention = f"FlashAttention {flash.version()}"
    else:
        attention = f"FlashAttention 2 from {'the flash-attn package' if flash.package_kernel() else 'torch'}"
    return f"{operators} and {attention}, in {str(worker.dtype).removeprefix('torch.')}"
