"""The `nemo-rl export` command, which writes a checkpoint as a Hugging Face folder."""

import argparse

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.base.streams import say, warn
from nemo_rl.checkpoint.best import best_checkpoint
from nemo_rl.checkpoint.export import check_export, export_checkpoint
from nemo_rl.checkpoint.folder import find_checkpoint
from nemo_rl.checkpoint.model_finder import ModelFinder
from nemo_rl.errors import UserError


def run(arguments: argparse.Namespace) -> None:
    """Export `arguments.checkpoint` to `arguments.out`, and print any warnings and the result."""
    best_by = None
    if arguments.best:
        built_in_metrics = {name: job.ranking_metrics for name, job in ALGORITHMS.items()}
        checkpoint, best_by = best_checkpoint(arguments.checkpoint, built_in_metrics, say, arguments.metric)
    elif arguments.metric is not None:
        raise UserError("--metric says what --best ranks the checkpoints by. Add --best, or leave out --metric.")
    else:
        checkpoint = find_checkpoint(arguments.checkpoint)
    finder = ModelFinder()
    base_model = None
    if arguments.base_model:
        check_export(arguments.out)  # before any weights are converted
        base_model = finder.find("--base-model", arguments.base_model)
    export_checkpoint(
        checkpoint,
        arguments.out,
        adapter=arguments.adapter,
        dtype=arguments.dtype,
        base_model=base_model,
        max_shard_size=arguments.max_shard_size,
        run=arguments.checkpoint,
        best_by=best_by,
        warn=warn,
    )
    exported = f"the adapter of {checkpoint.path}" if arguments.adapter else checkpoint.path
    say(f"Exported {exported} to {arguments.out}.")
