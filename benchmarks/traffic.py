"""What a step of the Qwen2.5-1.5B shape asks of an H100, counted on the simulated GPU. Nothing is timed.

uv run benchmarks/traffic.py

A step is two packed microbatches of 8,192 tokens, all of them targets, and clipped AdamW. nemo_rl/simulation/meter.py
has the rules of counting.
"""

import tempfile
from itertools import product

from transformers import AutoConfig

from nemo_rl.cli.estimate.gpus import GIB, GPUS
from nemo_rl.cli.estimate.processes import Setup, simulate
from nemo_rl.policy.backends import WorkerSpec
from nemo_rl.policy.config import PolicyConfig

LAYERS = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
BATCHING = {"max_total_sequence_length": 1025, "sequence_packing": {"train_mb_tokens": 8192}}


def main() -> None:
    model = AutoConfig.for_model("qwen2", **LAYERS, num_hidden_layers=28, vocab_size=151_936, tie_word_embeddings=True)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        for worker, fused in product(("dtensor", "megatron"), (True, False)):
            keys = {"model_name": folder, "fused_kernels": fused, "megatron_cfg": {"enabled": worker == "megatron"}}
            (report,) = simulate([Setup(WorkerSpec(PolicyConfig.model_validate(BATCHING | keys)), GPUS["h100"])])
            step = report.accumulation.moved + report.step.moved
            print(
                f"{worker}, {'fused' if fused else 'plain'}: {report.microbatch.moved.total() / 1e9:.0f} GB a "
                f"microbatch, {step.total() / 1e9:.0f} GB and {report.accumulation.flops / 1e12:.0f} TFLOP a step, "
                f"a peak of {report.training_peak / GIB:.1f} GiB"
            )
            print("  " + ", ".join(f"{name} {size / 1e9:.0f}" for name, size in step.most_common(6)))


if __name__ == "__main__":
    main()
