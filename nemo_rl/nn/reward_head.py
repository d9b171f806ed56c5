"""A reward model: a language model with a scalar head, as transformers' sequence classifiers have it.

While it trains, the language model's own head stays, frozen, so that the self-checks can run.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import pretrained
from nemo_rl.nn.weight_source import open_weights

SCORE_WEIGHT = "score.weight"  # [1, hidden]


def add_score_head(model: Any, weight: Tensor | None = None) -> None:
    """Without a `weight`, it is on the meta device. Call this after adding any adapter."""
    head = model.get_output_embeddings()
    for parameter in set(head.parameters()) - set(model.get_input_embeddings().parameters()):
        parameter.requires_grad_(False)
    model.score = nn.Linear(head.in_features if weight is None else weight.shape[1], 1, bias=False, device="meta")
    if weight is not None:
        model.score.weight = nn.Parameter(weight)


def initial_score(name: str, seed: int, section: str = "policy") -> Tensor:
    """The head of the model `name` if it has one, and else a random one that gives scores of about unit size."""
    config = pretrained.load_config(name, section)
    if pretrained.is_classifier(config):
        return open_weights(name, section)[SCORE_WEIGHT].whole().to(torch.float32, copy=True)
    width = pretrained.meta_model(config).get_output_embeddings().in_features
    return torch.randn(1, width, generator=torch.Generator().manual_seed(seed % 2**63)) * width**-0.5


def scoring_pad_id(tokenizer: Any, config: PreTrainedConfig) -> int | None:
    """The tokenizer's comes first, since that is what a batch will be padded with."""
    own = tokenizer.pad_token_id
    return getattr(config.get_text_config(), "pad_token_id", None) if own is None else own


def as_classifier(model: Any, pad_id: int | None) -> Any:
    """transformers' class around the same tensors. It scores the last token that is not `pad_id`."""
    config = copy.deepcopy(model.config)
    config.num_labels, config.pad_token_id, config.get_text_config().pad_token_id = 1, pad_id, pad_id
    with torch.device("meta"):
        classifier = AutoModelForSequenceClassification.from_config(config)
    own = model.state_dict()
    classifier.load_state_dict({name: own[name] for name in classifier.state_dict()}, assign=True)
    return classifier


def check_can_score(name: str, config: PreTrainedConfig, section: str = "policy") -> None:
    """Refuse a model whose export would not load."""
    if pretrained.is_classifier(config) and config.num_labels != 1:
        raise UserError(f"{section}.model_name={name} has {config.num_labels} labels, and a reward model has one.")
    add_score_head(model := pretrained.meta_model(config, whole=True))
    try:
        as_classifier(model, None)
    except (ValueError, KeyError, RuntimeError) as error:
        raise UserError(
            f"transformers has no sequence classifier of {config.model_type} with one linear head "
            f"({first_line(error):.100}), so a reward model of it could not be loaded. Choose another model."
        ) from error
