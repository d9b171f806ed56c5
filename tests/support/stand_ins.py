"""What the manual's examples run on in the tests: tiny models under the names of the real ones, and mostly no Ray."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from nemo_rl.client import pool
from nemo_rl.runtime.local import open_local_runtime
from nemo_rl.runtime.start import open_runtime
from tests.support import tiny, vision

ORGANISATION = "HuggingFaceTB"
NAMES = ["SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct"]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# ChatML without tools, as the real models have it.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer():
    """One token for each byte, so that any text can be encoded."""
    vocabulary = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=TEMPLATE, bos_token=SPECIAL[1], eos_token=SPECIAL[2], pad_token=SPECIAL[2]
    )


def save_models(folder):
    """Returns the organisation's folder, with one subfolder for each model."""
    tokenizer = byte_tokenizer()
    for seed, name in enumerate(NAMES):
        model_folder = folder / ORGANISATION / name
        tiny.save_model(model_folder, "llama", seed, vocab_size=len(tokenizer), max_position_embeddings=8192)
        tokenizer.save_pretrained(model_folder)
    vision.save_model(folder / ORGANISATION / "SmolVLM-256M-Instruct", "idefics3")
    return folder / ORGANISATION


def use_ray_only_for_several_ranks():
    """For the rest of this process, a lone worker runs in it. Rewards and episodes keep their own processes."""
    pool.open_runtime = lambda config, layout: (
        open_local_runtime(layout) if layout.ranks == 1 else open_runtime(config, layout)
    )
