"""The towers of a multimodal model: its vision and audio encoders, and their projectors.

They are frozen, unless `train_vision_tower` is on. LoRA and FP8 leave them out. Images go through a separate copy of
the vision weights (`vision_tower.py`), so the towers inside a worker's model only hold those weights.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def has_towers(config: PreTrainedConfig) -> bool:
    """Whether the config is multimodal, which means that it holds the language model's config as `text_config`."""
    return isinstance(getattr(config, "text_config", None), PreTrainedConfig)


def towers(model: Any) -> list[nn.Module]:
    """The outermost modules that have parameters, and are no part of the language model or its head."""
    text_parts = _text_parts(model)

    def find_in(module: nn.Module) -> Iterator[nn.Module]:
        if module in text_parts:
            return
        if any(submodule in text_parts for submodule in module.modules()):
            for child in module.children():
                yield from find_in(child)
        elif next(module.parameters(), None) is not None:
            yield module

    return list(find_in(model))


def tower_modules(model: Any) -> set[nn.Module]:
    """The towers, with all their submodules."""
    return {module for tower in towers(model) for module in tower.modules()}


def tower_weights(model: Any) -> set[str]:
    """The names of the parameters and buffers outside the language model and its head.

    This includes tensors that the model holds directly, outside any tower's module.
    """
    text_tensor_ids: set[int] = set()
    for part in _text_parts(model):
        text_tensor_ids.update(id(tensor) for tensor in (*part.parameters(), *part.buffers()))
    named_tensors = (*model.named_parameters(), *model.named_buffers())
    return {name for name, tensor in named_tensors if id(tensor) not in text_tensor_ids}


def vision_weights(model: Any) -> set[str]:
    """The names of the towers' parameters and buffers that images reach."""
    return {name for name in tower_weights(model) if "audio" not in name}


def vision_parameters(model: Any) -> dict[str, nn.Parameter]:
    """The parameters among `vision_weights`, by name, in the model's order."""
    names = vision_weights(model)
    return {name: parameter for name, parameter in model.named_parameters() if name in names}


def unfreeze_vision_tower(model: Any) -> None:
    """Train the vision encoder and its projector."""
    for parameter in vision_parameters(model).values():
        parameter.requires_grad_(True)


def freeze_towers(model: Any) -> None:
    """Stop training the towers. They get no gradient from text, but weight decay would still shrink them."""
    names = tower_weights(model)
    for name, parameter in model.named_parameters():
        if name in names:
            parameter.requires_grad_(False)


def renamer(model: Any, whole: Any) -> Callable[[str], str]:
    """Make a function that maps the names of `model`'s layers and tensors to their names in `whole`.

    `whole` is the same model with its towers.
    """
    if type(model) is type(whole):
        return lambda name: name
    old_body, old_head = _body_and_head_names(model)
    new_body, new_head = _body_and_head_names(whole)

    def rename(name: str) -> str:
        for old, new in ((old_head, new_head), (old_body, new_body)):
            if f"{name}.".startswith(f"{old}."):
                return new + name.removeprefix(old)
        return name

    return rename


def _body_and_head_names(model: Any) -> tuple[str, str]:
    """The names of the module that holds the embedding, and of the language-model head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]


def _text_parts(model: Any) -> list[nn.Module]:
    """The modules that text reaches: the language model, its head, and a reward model's score head."""
    if not has_towers(model.config):
        return [model]
    parts = [model.get_decoder(), model.get_output_embeddings()]
    if hasattr(model, "score"):
        parts.append(model.score)
    return parts
