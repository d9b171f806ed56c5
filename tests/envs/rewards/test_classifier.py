"""A sequence classifier without a chat template, as `env.reward`."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, BertTokenizer

from nemo_rl.envs.rewards.model import RewardModel

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[", "]", "sep", *"abcdq"]


@pytest.fixture(params=["bert", "deberta-v2", "roberta"])
def judge(request, tmp_path):
    """The reward, and transformers' own score of a pair."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"vocab_size": len(WORDS), "max_position_embeddings": 18, "type_vocab_size": 2, "pooler_hidden_size": 16}
    config = AutoConfig.for_model(request.param, num_labels=1, initializer_range=0.5, pad_token_id=0, **sizes)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    tokenizer = BertTokenizer({word: index for index, word in enumerate(WORDS)}, model_max_length=16)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    return RewardModel(str(tmp_path)), lambda *pair: model(**tokenizer(*pair, return_tensors="pt")).logits.item()


def test_it_scores_its_tokenizers_encoding_of_the_pair(judge):
    reward, score = judge
    turns = [{"role": "system", "content": "d"}, {"role": "user", "content": "q a"}]
    scores = reward(["q a", turns, "q"], ["b c", [{"role": "assistant", "content": "b"}], "b [SEP] c"])
    assert scores == pytest.approx([score("q a", "b c"), score("d q a", "b"), score("q", "b [ sep ] c")], abs=1e-5)


def test_a_pair_that_is_longer_than_its_tokenizer_allows_is_a_failure(judge):
    reward, score = judge
    fits, too_long = reward(["q", "q"], ["a " * 12, "a " * 13])
    assert fits == pytest.approx(score("q", "a " * 12), abs=1e-5)
    assert "16 positions" in str(too_long)
