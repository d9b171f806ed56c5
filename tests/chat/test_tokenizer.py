import json
import sys

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from nemo_rl.chat.config import TokenizerConfig
from nemo_rl.chat.tokenizer import load_tokenizer
from nemo_rl.errors import UserError


@pytest.mark.parametrize("kind", ["GPT2", "Qwen2", "Llama", "Gemma", "GPTNeoX", "T5"])
@pytest.mark.parametrize("added", [[], ["<tool_call>", "kinase"]])
def test_a_folder_that_lacks_the_vocabulary_is_refused(tmp_path, kind, added):
    tokens = {100 + index: {"content": token, "special": False} for index, token in enumerate(added)}
    settings = {"tokenizer_class": f"{kind}Tokenizer", "added_tokens_decoder": tokens}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match="no tokenizer files with a vocabulary"):
        load_tokenizer(TokenizerConfig(), str(tmp_path))


def test_an_alphabet_of_added_tokens_is_a_vocabulary(tmp_path):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    tokenizer.add_tokens(list("ACGT"))
    tokenizer.save_pretrained(tmp_path)
    assert load_tokenizer(TokenizerConfig(), str(tmp_path)).encode("GATC") == [2, 0, 3, 1]


def test_a_tokenizer_that_needs_a_missing_library_is_refused_with_its_name(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacremoses", None)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BioGptTokenizer"}))
    with pytest.raises(UserError, match="install sacremoses"):
        load_tokenizer(TokenizerConfig(), str(tmp_path))
