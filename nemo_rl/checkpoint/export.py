"""Exporting a checkpoint as a Hugging Face folder, for `nemo-rl export` and `Model.export`.

An export runs in one process, on the CPU, and never holds the whole model in memory. It needs no optimizer state.
export_weights.py writes the weights, export_adapter.py a LoRA adapter, export_files.py the config and the tokenizer,
and card.py the model card.
"""

import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError

from nemo_rl.base.streams import printable
from nemo_rl.checkpoint.card import Contents, write_card
from nemo_rl.checkpoint.export_adapter import write_adapter
from nemo_rl.checkpoint.export_files import ExportFiles
from nemo_rl.checkpoint.export_weights import TrainedModel, has_score_head, write_shards
from nemo_rl.checkpoint.folder import MODEL_FILES, STATE, Checkpoint
from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.image_processor import takes_images
from nemo_rl.nn.reward_head import check_has_classifier, scoring_pad_id

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
DEFAULT_SHARD_SIZE = 5 * 10**9  # in bytes


def export_checkpoint(
    checkpoint: Checkpoint,
    out: str | Path,
    *,
    adapter: bool = False,
    dtype: str = "float32",
    base_model: str | None = None,
    max_shard_size: int = DEFAULT_SHARD_SIZE,
    run: str | Path | None = None,
    best_by: str | None = None,
    with_weights: bool = True,
    warn: Callable[[str], None] | None = None,
) -> Path:
    """Write a checkpoint's model as a folder that transformers and vLLM load. It prints nothing.

    A model with a scalar head becomes a sequence classifier, and any other a causal LM. The folder appears only once
    it is complete.

    Args:
        checkpoint: From `find_checkpoint`. The checkpoints of further models in its `models/` are not exported.
        out: A folder that does not exist, or is empty.
        adapter: Write only the LoRA adapter, in peft's format. By default it is merged into the weights.
        dtype: "float32" or "bfloat16".
        base_model: Where the model that training started from is, if it has moved.
        max_shard_size: The most bytes of tensors in one file.
        run: The folder that the checkpoint was found from. The model card takes the first results from a run's log.
        best_by: The metric by which the checkpoint was chosen as the best, if it was. The model card names it.
        with_weights: If false, the weights are neither verified nor written.
        warn: Gets a message if the export has to leave out a part of the starting model, such as its vision
            tower. By default the message is a Python warning.

    Returns:
        The absolute path of the folder.

    Raises:
        UserError: `check_export` refuses the arguments, the checkpoint is damaged, the starting model is needed and
            cannot be found, or the folder cannot be written.
    """
    warn = warn or _python_warning
    lora = LoRAConfig(**checkpoint.record.config["policy"].get("lora", {}))
    unread = [] if with_weights else [name for name in checkpoint.files if name.startswith(f"{STATE}/")]
    checkpoint.check_whole(but=[*checkpoint.nested_files, *unread])
    is_classifier = has_score_head(checkpoint)
    target = check_export(
        out,
        adapter=adapter,
        dtype=dtype,
        max_shard_size=max_shard_size,
        has_lora=lora.enabled,
        has_score_head=is_classifier,
        name=str(checkpoint.path),
    )

    torch_dtype = DTYPES[dtype]
    config = pretrained.load_config(str(checkpoint.path / MODEL_FILES))
    if is_classifier:
        check_has_classifier(config, f"{checkpoint.path} cannot be exported. Model.load still opens it.")
    trained = TrainedModel(checkpoint, config, lora, base_model=base_model, warn=warn)
    files = ExportFiles(checkpoint, config, trained.starting_model, warn=warn)
    with _atomic_folder(target, name=str(out)) as folder:
        files.write_tokenizer(folder)
        files.write_processor(folder, trained.has_starting_towers)
        if adapter:
            write_adapter(trained.adapter(torch_dtype), folder)
            contents = Contents("adapter", dtype, pretrained.auto_class_name(config), takes_images(config))
            write_card(folder, checkpoint, contents, run, best_by)
            return target
        if is_classifier:
            lazy = trained.reward_model(scoring_pad_id(files.tokenizer, config))
        else:
            lazy = trained.language_model()
        if with_weights:
            write_shards(lazy, trained.unloaded_tensors(torch_dtype), folder, torch_dtype, max_shard_size)
        files.write_config(
            folder,
            lazy.model,
            torch_dtype,
            is_classifier=is_classifier,
            has_unloaded_tensors=trained.has_starting_model,
        )
        if not is_classifier:
            files.write_generation_config(folder, lazy.model.config)
        contents = Contents(
            kind="classifier" if is_classifier else "model",
            dtype=dtype,
            auto_class=pretrained.auto_class_name(config),
            takes_images=takes_images(lazy.model.config) and not is_classifier,
        )
        write_card(folder, checkpoint, contents, run, best_by)
    return target


def check_export(
    out: str | Path,
    *,
    adapter: bool = False,
    dtype: str = "float32",
    max_shard_size: int = DEFAULT_SHARD_SIZE,
    has_lora: bool = True,
    has_score_head: bool = False,
    name: str = "The model",
) -> Path:
    """Raise UserError for an export that can be refused before any work is done. Nothing is written.

    Args:
        out, adapter, dtype, max_shard_size: As for `export_checkpoint`.
        has_lora: Whether the model was trained with LoRA.
        has_score_head: Whether the model has a scalar head.
        name: What messages call the model.

    Returns:
        The absolute path of `out`.
    """
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise UserError(f"Cannot export with dtype={dtype!r}. Give {' or '.join(map(repr, DTYPES))}.")
    if not isinstance(max_shard_size, int) or max_shard_size <= 0:
        raise UserError(f"Cannot export with max_shard_size={max_shard_size!r}. Give a whole number of bytes above 0.")
    if adapter and not has_lora:
        raise UserError(
            f"{name} was trained without LoRA, so it has no adapter. Leave out --adapter (in Python, adapter=True)."
        )
    if adapter and has_score_head:
        raise UserError(
            f"{name} has a scalar head besides its adapter. Export it merged, without --adapter (in Python, "
            "adapter=True)."
        )
    target = Path(out).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{out} exists and is not an empty folder. Give another.")
    return target


@contextmanager
def _atomic_folder(target: Path, name: str) -> Iterator[Path]:
    """Yield a hidden folder to write in, and rename it to `target` if the block succeeds. `name` is for messages."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            folder = Path(scratch, "export")  # unlike `scratch`, it gets the usual permissions
            folder.mkdir()
            yield folder
            folder.rename(target)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write {name} ({first_line(error)}).") from error


def _python_warning(message: str) -> None:
    warnings.warn(printable(message), stacklevel=2)
