"""What a training step of a model shaped like Qwen2.5-1.5B asks of an H100, counted on the simulated GPU.

uv run benchmarks/traffic.py

Nothing is timed. A step is two packed microbatches of 8,192 tokens, all of them targets, and clipped AdamW.
nemo_rl/compat/simulated_gpu/meter.py has the rules of counting.
"""

import tempfile
from itertools import product

from transformers import AutoConfig

from nemo_rl.cli.estimate.gpus import GIB, GPUS
from nemo_rl.cli.estimate.processes import Setup, simulate
from nemo_rl.policy.backends import WorkerSpec
from nemo_rl.policy.config import PolicyConfig

MODEL = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "num_hidden_layers": 28,
    "vocab_size": 151_936,
    "tie_word_embeddings": True,
}
BATCHING = {"max_total_sequence_length": 1025, "sequence_packing": {"train_mb_tokens": 8192}}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model("qwen2", **MODEL).save_pretrained(folder)
        for worker, fused in product(("dtensor", "megatron"), (True, False)):
            keys = {"model_name": folder, "fused_kernels": fused, "megatron_cfg": {"enabled": worker == "megatron"}}
            config = PolicyConfig.model_validate(BATCHING | keys)
            (report,) = simulate([Setup(WorkerSpec(config), GPUS["h100"])])
            step_bytes = report.accumulation.moved + report.step.moved  # by operation
            print(
                f"{worker}, {'fused' if fused else 'plain'}: {report.microbatch.moved.total() / 1e9:.0f} GB a "
                f"microbatch, {step_bytes.total() / 1e9:.0f} GB and {report.accumulation.flops / 1e12:.0f} TFLOP a "
                f"step, a peak of {report.training_peak / GIB:.1f} GiB"
            )
            print("  " + ", ".join(f"{name} {size / 1e9:.0f}" for name, size in step_bytes.most_common(6)))


if __name__ == "__main__":
    main()
