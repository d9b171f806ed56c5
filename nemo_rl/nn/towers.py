"""The parts of a model that text never reaches: its vision and audio towers, and their projectors."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def has_towers(config: PreTrainedConfig) -> bool:
    """Whether the config holds its language model's as one part among others."""
    return isinstance(getattr(config, "text_config", None), PreTrainedConfig)


def towers(model: Any) -> list[nn.Module]:
    """The outermost modules that have parameters, and are no part of the language model or its head."""
    text = _text_parts(model)

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        if module in text:
            return
        if any(inner in text for inner in module.modules()):
            for child in module.children():
                yield from outermost(child)
        elif next(module.parameters(), None) is not None:
            yield module

    return list(outermost(model))


def tower_weights(model: Any) -> set[str]:
    """Name the parameters and buffers outside the language model and its head. Some belong to no tower's module."""
    text = {id(own) for part in _text_parts(model) for own in (*part.parameters(), *part.buffers())}
    return {name for name, own in (*model.named_parameters(), *model.named_buffers()) if id(own) not in text}


def freeze_towers(model: Any) -> None:
    """They get no gradient from text, but weight decay would still wear them down."""
    names = tower_weights(model)
    for name, parameter in model.named_parameters():
        if name in names:
            parameter.requires_grad_(False)


def _text_parts(model: Any) -> tuple[nn.Module, ...]:
    return (model.get_decoder(), model.get_output_embeddings()) if has_towers(model.config) else (model,)
