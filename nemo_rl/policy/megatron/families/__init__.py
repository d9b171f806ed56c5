"""The model families that the Megatron worker trains, one in each file. None of them imports Megatron.

To add a family, write a file here with a subclass of `base.Family`. docs/how-to/add-a-megatron-family.md shows how. A
multimodal model is of the family of its language model.
"""

import pkgutil
from functools import cache
from importlib import import_module
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.towers import has_towers, tower_weights
from nemo_rl.policy.megatron.families.base import Family
from nemo_rl.policy.megatron.names import HEAD, TensorNames

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@cache
def families() -> dict[str, type[Family]]:
    """The class of each family, by the `model_type` of transformers' config of the language model."""
    found = {}
    for file in pkgutil.iter_modules(__path__):
        for value in vars(import_module(f"{__name__}.{file.name}")).values():
            if isinstance(value, type) and issubclass(value, Family):
                found.update(dict.fromkeys(vars(value).get("model_types", ()), value))
    return dict(sorted(found.items()))


def family_of(text_config: Any) -> Family:
    """The family of a model that `check_supported` has passed, given its language model's transformers config."""
    return families()[text_config.model_type](text_config)


def check_supported(model_config: Any, section: str = "policy") -> None:
    """Raise UserError if the Megatron worker cannot build the model that has this transformers config."""
    text_config = model_config.get_text_config()
    if text_config.model_type not in families():
        subject = "its language model" if has_towers(model_config) else "it"
        reason = (
            f"{subject} is a {text_config.model_type} model, and this worker's families are {', '.join(families())}"
        )
        raise unsupported(reason, section)
    family = family_of(text_config)
    if family.has_rope and (rope_type := text_config.rope_parameters["rope_type"]) not in ROPE_TYPES:
        raise unsupported(f"its RoPE is {rope_type}", section)

    # `MegatronModel` checks the tensors in the decoder layers, as it builds them.
    model = pretrained.meta_model(model_config)
    names = TensorNames.of(model)
    known = {names.embedding, f"{names.body}{family.final_norm}.weight", HEAD, *tower_weights(model)}
    for name in pretrained.named_weights(model):
        if name not in known and names.layer_of(name) is None:
            raise unsupported(f"it has {name}", section)


def unsupported(reason: str, section: str) -> UserError:
    """The error for a model that only the DTensor worker can train."""
    return UserError(
        f"The Megatron worker cannot train this model: {reason}. Set {section}.megatron_cfg.enabled=false, "
        "and the DTensor worker will train it."
    )
