"""The `nemo-rl export` command, which writes a checkpoint as a Hugging Face folder."""

import argparse

from nemo_rl.base.streams import say, warn
from nemo_rl.checkpoint.export import export_checkpoint
from nemo_rl.checkpoint.folder import find_checkpoint


def run(arguments: argparse.Namespace) -> None:
    """Export `arguments.checkpoint` to `arguments.out`, and print any warnings and the result."""
    checkpoint = find_checkpoint(arguments.checkpoint)
    export_checkpoint(
        checkpoint,
        arguments.out,
        adapter=arguments.adapter,
        dtype=arguments.dtype,
        base_model=arguments.base_model,
        max_shard_size=arguments.max_shard_size,
        warn=warn,
    )
    exported = f"the adapter of {checkpoint.path}" if arguments.adapter else checkpoint.path
    say(f"Exported {exported} to {arguments.out}.")
