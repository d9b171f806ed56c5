"""How long a command of one tiny step takes, as a multiple of the time to import a model class.

uv run benchmarks/start.py [--rounds N] [key=value ...]

Every command is a fresh process, timed from its start to its exit. Each round runs all commands once, and a ratio
compares two times of the same round, so a machine whose speed drifts still gives steady ratios.
"""

import argparse
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from runs import EXAMPLES

from nemo_rl.compat.hidden_imports import hide_unneeded

IMPORT = "from transformers import LlamaForCausalLM"
# transformers imports torchao and fla if they are installed, which a job prevents. This is the stricter yardstick.
LEAN_IMPORT = f"import sys; sys.modules.update(torchao=None, fla=None); {IMPORT}"
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# A random model gets no sum right, and GRPO skips a group whose rewards are equal. This reward gives it a gradient.
VARYING_REWARD = "def varying(completion_ids):\n    return [sum(ids) % 7 for ids in completion_ids]\n"


def save_tiny_model(folder: Path) -> None:
    """Save a random Llama of two narrow layers, with one token for each character."""
    hide_unneeded()
    import torch
    from tokenizers import Tokenizer, decoders, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
    from transformers.utils.logging import disable_progress_bar

    special_tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    vocabulary = [*special_tokens.values(), *string.printable]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **special_tokens)
    tokenizer.save_pretrained(folder)

    config = LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
    )
    torch.manual_seed(0)
    disable_progress_bar()
    LlamaForCausalLM(config).save_pretrained(folder)


def seconds_to_exit(arguments: list[str], expected_status: int = 0) -> float:
    """Time Python with these arguments. It runs in a new folder, so that no job resumes an earlier one."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
        seconds = time.perf_counter() - start
    if done.returncode != expected_status:
        sys.exit(f"{' '.join(arguments)} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return seconds


def time_round(job: list[str], reward_file: Path) -> dict[str, float]:
    return {
        "Import": seconds_to_exit(["-c", IMPORT]),
        "Lean import": seconds_to_exit(["-c", LEAN_IMPORT]),
        "One step with Ray": seconds_to_exit(job),
        "The same with a varying reward": seconds_to_exit([*job, f"env.reward=[math,{reward_file}:varying]"]),
        "One step with the local runtime": seconds_to_exit([*job, "cluster.runtime=local"]),
        "A missing data file, with Ray": seconds_to_exit([*job, "data.train.data_path=none.jsonl"], expected_status=1),
    }


def summary(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model, reward_file = Path(folder, "model"), Path(folder, "reward.py")
        save_tiny_model(model)
        reward_file.write_text(VARYING_REWARD)
        script = (EXAMPLES / "run_grpo.py").resolve()
        job = [str(script), f"policy.model_name={model}", "grpo.max_num_steps=1", *arguments.overrides]
        rounds = [time_round(job, reward_file) for _ in range(arguments.rounds)]

    print("| Command | Seconds | Times the import | Times the lean import |\n| --- | --- | --- | --- |")
    for name in rounds[0]:
        cells = [name, summary([seconds[name] for seconds in rounds])]
        for yardstick in ("Import", "Lean import"):
            cells.append(summary([seconds[name] / seconds[yardstick] for seconds in rounds]))
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
