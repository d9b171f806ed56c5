"""The parts of a model that text never reaches: its vision and audio towers, and their projectors."""

from collections.abc import Callable, Iterator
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


def renamer(model: Any, whole: Any) -> Callable[[str], str]:
    """Map the names of `model`'s layers and tensors to those in `whole`, which is the same model with its towers."""
    if type(model) is type(whole):
        return lambda name: name
    (old_body, old_head), (body, head) = _places(model), _places(whole)

    def rename(name: str) -> str:
        for old, new in ((old_head, head), (old_body, body)):
            if f"{name}.".startswith(f"{old}."):
                return new + name.removeprefix(old)
        return name

    return rename


def _places(model: Any) -> tuple[str, str]:
    """The names of the module that holds the embedding, and of the head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]


def _text_parts(model: Any) -> tuple[nn.Module, ...]:
    if not has_towers(model.config):
        return (model,)
    return model.get_decoder(), model.get_output_embeddings(), *([model.score] if hasattr(model, "score") else [])
