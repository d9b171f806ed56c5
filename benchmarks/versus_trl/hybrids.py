"""A GRPO update of a hybrid model, packed and in the padded fallback, on random weights. It needs no TRL.

uv run benchmarks/versus_trl/hybrids.py --data train.jsonl --solutions model_solutions.jsonl

The update is one group of 8 with four examples in its prompt, as in the comparison with TRL. The two take turns, and
must agree on the gradient's norm.
"""

import argparse
import math
import tempfile
from statistics import median
from typing import Any

import ours
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar
from work import ON_GPU, Steps, read

from nemo_rl.client.config import DEFAULT_MODEL
from nemo_rl.compat.hidden_imports import hide_unneeded

# SmolLM2-135M's widths and vocabulary, with each family's own mix of layers.
COMMON = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 20, "vocab_size": 49_152}
COMMON |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {"head_dim": 64, "linear_num_key_heads": 8, "linear_num_value_heads": 8},
    "bamba": {"mamba_n_heads": 18, "mamba_d_head": 64, "mamba_d_state": 128, "attn_layer_indices": [6, 13]},
    "lfm2": {"full_attn_idxs": [2, 5, 8, 11, 14, 17], "block_auto_adjust_ff_dim": False},
}


def measure(shape: str, steps: list[Any], budget: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        config = AutoConfig.for_model(shape, **COMMON, **SHAPES[shape])
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        fallback = {"sequence_packing": {"enabled": False}, "dynamic_batching": {"train_mb_tokens": budget}}
        modes = {"sequence_packing": {"train_mb_tokens": budget}}, fallback
        rounds = [[ours.update(folder, step, **mode) for mode in modes] for step in steps][1:]
    ours._workers.cache_clear()
    for packed, padded in rounds:
        if not math.isclose(packed.grad_norm or 0, padded.grad_norm or 0, rel_tol=5e-2 if ON_GPU else 1e-3):
            raise RuntimeError(f"the gradient's norm is {packed.grad_norm} packed, and {padded.grad_norm} padded")
    packed_time, padded_time = (median(result.seconds for result in mode) for mode in zip(*rounds, strict=True))
    ratios = [padded.seconds / packed.seconds for packed, padded in rounds]
    print(
        f"{shape}: padded {padded_time:.1f} s, packed {packed_time:.1f} s; "
        f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="GSM8K's training problems")
    parser.add_argument("--solutions", required=True, help="GSM8K's model solutions")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--budget", type=int, default=16_384 if ON_GPU else 2048, help="tokens of a microbatch")
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up")
    arguments = parser.parse_args()
    disable_progress_bar()
    hide_unneeded()
    tokenizer, data = AutoTokenizer.from_pretrained(DEFAULT_MODEL), (read(arguments.data), read(arguments.solutions))
    steps = Steps(tokenizer, *data, arguments.rounds + 1).group_of_eight(examples=4)
    for step in steps[1:]:
        print(f"A prompt of {len(step.prompts[0])} tokens, and completions of {sum(map(len, step.completions))} in all")
    for shape in arguments.shapes:
        measure(shape, steps, arguments.budget)


if __name__ == "__main__":
    main()
