"""The scalar head that turns a language model into a reward model or a critic, as in transformers' classifiers.

The policy workers add the head to train such a model, and export converts the result to a classifier. In training
the language-model head stays in place, frozen, so that the workers' self-checks can run.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig

from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.pretrained import SCORE_WEIGHT
from nemo_rl.nn.weight_source import open_weights


def add_score_head(model: Any, weight: Tensor | None = None) -> None:
    """Add `model.score`, and freeze the language-model head. Call this after adding any adapter.

    Without a `weight`, the score head is on the meta device.
    """
    head = model.get_output_embeddings()
    for parameter in set(head.parameters()) - set(model.get_input_embeddings().parameters()):
        parameter.requires_grad_(False)
    hidden_size = head.in_features if weight is None else weight.shape[1]
    model.score = nn.Linear(hidden_size, 1, bias=False, device="meta")
    if weight is not None:
        model.score.weight = nn.Parameter(weight)


def initial_score(name: str, seed: int | None, section: str = "policy") -> Tensor:
    """The score head's initial weight. If the model `name` is a classifier, the weight is read from its files.

    Otherwise it is random, and scaled to give scores of about unit size. Without a `seed` it is zero, so that a new
    critic adds no noise to the first advantages.
    """
    config = pretrained.load_config(name, section)
    if pretrained.is_classifier(config):
        return open_weights(name, section)[SCORE_WEIGHT].whole().to(torch.float32, copy=True)
    width = pretrained.meta_model(config).get_output_embeddings().in_features
    if seed is None:
        return torch.zeros(1, width)
    return torch.randn(1, width, generator=torch.Generator().manual_seed(seed % 2**63)) * width**-0.5


def scoring_pad_id(tokenizer: Any, config: PreTrainedConfig) -> int | None:
    """The pad token for a classifier's config. The tokenizer's is preferred, because it will pad the batches."""
    if tokenizer.pad_token_id is not None:
        return tokenizer.pad_token_id
    return getattr(config.get_text_config(), "pad_token_id", None)


def as_classifier(model: Any, pad_id: int | None) -> Any:
    """transformers' sequence classifier with the tensors of `model`. It scores the last token that is not `pad_id`."""
    config = copy.deepcopy(model.config)
    config.num_labels = 1
    config.pad_token_id = pad_id
    config.get_text_config().pad_token_id = pad_id
    with torch.device("meta"):
        classifier = AutoModelForSequenceClassification.from_config(config)
    weights = model.state_dict()
    classifier.load_state_dict({name: weights[name] for name in classifier.state_dict()}, assign=True)
    return classifier


def check_has_one_label(name: str, config: PreTrainedConfig, section: str = "policy") -> None:
    """Raise a UserError if the model is a classifier whose head gives more than one number."""
    if pretrained.is_classifier(config) and config.num_labels != 1:
        raise UserError(f"{section}.model_name={name} has {config.num_labels} labels, and a reward model has one.")


def check_has_classifier(config: PreTrainedConfig, remedy: str) -> None:
    """Raise a UserError, which ends with `remedy`, if transformers could not load this model with a scalar head."""
    model = pretrained.meta_model(config, whole=True)
    add_score_head(model)
    try:
        as_classifier(model, None)
    except (ValueError, KeyError, RuntimeError) as error:
        raise UserError(
            f"transformers has no sequence classifier of {config.model_type} with one linear head, so {remedy}"
        ) from error
