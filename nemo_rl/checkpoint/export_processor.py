"""Storing a run's `processor_kwargs` in the processor's files, so that an export reads images as training did."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import PIL.Image
import torch
from transformers import PreTrainedConfig

from nemo_rl.base.image import Image
from nemo_rl.checkpoint.source_files import Files, write_files
from nemo_rl.nn.image_processor import ImageProcessor

_PROCESSOR_CONFIG = "processor_config.json"  # transformers 5 keeps the image processor's settings in a section of it
_IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"  # and transformers 4 in this file
_PROBE_SIZES = ((60, 40), (1800, 700))  # small enough to be scaled up, and large enough to be scaled down or split


def with_settings(
    files: Files, settings: Mapping[str, Any], config: PreTrainedConfig, other_files: Files
) -> Files | None:
    """Return a processor's files with `settings` as their defaults.

    Returns None if the processor would then not behave as it does when it is given the settings. Some processors
    overrule their files, as Gemma 3's does for `do_pan_and_scan`.

    Args:
        files: The processor's files.
        settings: The run's `processor_kwargs`.
        config: The model's transformers config.
        other_files: The files of the config and the tokenizer, without which the processor does not load.
    """
    changed = dict(files)
    if _IMAGE_PROCESSOR_CONFIG in files:
        changed[_IMAGE_PROCESSOR_CONFIG] = _as_json(json.loads(files[_IMAGE_PROCESSOR_CONFIG]) | dict(settings))
    whole = json.loads(files.get(_PROCESSOR_CONFIG, b"{}"))
    if "image_processor" in whole:
        whole["image_processor"] |= settings
        changed[_PROCESSOR_CONFIG] = _as_json(whole)

    with suppress(Exception):  # each processor fails with different exceptions, and then the files stay as they are
        in_training = _process_probes(other_files | files, config, settings)
        torch.testing.assert_close(_process_probes(other_files | changed, config, {}), in_training, rtol=0, atol=0)
        return changed
    return None


def _process_probes(files: Files, config: PreTrainedConfig, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    gradient = PIL.Image.radial_gradient("L")
    images = [Image.from_pil(gradient.resize(size), "The export's check") for size in _PROBE_SIZES]
    with tempfile.TemporaryDirectory() as scratch:
        write_files(files, Path(scratch))
        processor = ImageProcessor(scratch, config, settings)
        return [processor.process([image]) for image in images]


def _as_json(settings: dict[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()
