"""Choosing the checkpoint for `nemo-rl export --best`, by the rules with which retention.py keeps the best."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.folder import RECORD, Checkpoint, Record, find_checkpoint, list_checkpoints, logged_steps
from nemo_rl.checkpoint.retention import DivergenceMonitor, Ranking, since_last_change
from nemo_rl.errors import UserError


def best_checkpoint(
    name: str, built_in_metrics: Mapping[str, Mapping[str, bool]], report: Callable[[str], None]
) -> Checkpoint:
    """Return the best checkpoint of a run.

    Args:
        name: A run's folder, or a folder of checkpoints.
        built_in_metrics: Each built-in algorithm's `ranking_metrics`, for checkpoints that do not record their ranking.
        report: Gets a line about the choice, and one about each step that seems better but was not chosen.

    Raises:
        UserError: There is no checkpoint to choose, or none has the metric.
    """
    if (Path(name).expanduser() / RECORD).exists():
        raise UserError(f"{name} is one checkpoint, so --best has nothing to choose from. Give the run's folder.")
    latest = find_checkpoint(name)
    ranking = _ranking(latest.record, built_in_metrics)
    metric = ranking.metric
    newest_first = list_checkpoints(latest.path.parent, lambda message: None)[::-1]
    comparable = since_last_change(newest_first)
    earlier = newest_first[len(comparable) :]
    log = logged_steps(latest, name)

    candidates = [checkpoint for checkpoint in comparable if ranking.is_measured(checkpoint.record.metrics)]
    if not candidates:
        steps = ", ".join(str(checkpoint.record.step) for checkpoint in reversed(comparable))
        raise UserError(
            f"No checkpoint of {name} has a value of {metric} to rank it by (steps: {steps}). Leave out --best to "
            "export the latest, or name a step_N folder."
        )
    last_sound_step = _last_sound_step(log, latest)
    if not metric.startswith("validation/"):  # it was measured before the step's update, which may have done harm
        candidates = [each for each in candidates if each.record.step <= last_sound_step] or candidates
    best = max(candidates, key=ranking.sort_key)

    step, metrics = best.record.step, best.record.metrics
    extreme = "highest" if ranking.higher_is_better else "lowest"
    report(f"The best checkpoint is step {step}, with the {extreme} {metric}: {metrics[metric]:.4g}.")
    if step > last_sound_step:
        report(f"The run's loss or gradient norm looks diverged after step {last_sound_step}.")
    for checkpoint in earlier:
        if ranking.merit(checkpoint.record.metrics) > ranking.merit(metrics):
            report(
                f"{checkpoint.path.name} has {checkpoint.record.metrics[metric]:.4g}, but is not ranked, because the "
                "run's validation data, reward or settings changed after it."
            )

    first_step = earlier[0].record.step + 1 if earlier else 0
    saved = {checkpoint.record.step for checkpoint in newest_first}
    unsaved = [row for row in log if row["step"] >= first_step and row["step"] not in saved]
    rival = max(unsaved, key=lambda row: (ranking.merit(row), row["step"]), default=None)
    if rival and ranking.merit(rival) > ranking.merit(metrics):
        why = "is the starting model" if rival["step"] == 0 else "has no checkpoint"
        report(f"The log shows a better value, {rival[metric]:.4g}, at step {rival['step']}, which {why}.")
    return best


def _ranking(record: Record, built_in_metrics: Mapping[str, Mapping[str, bool]]) -> Ranking:
    if record.ranked_by:
        return Ranking(record.ranked_by, record.higher_is_better)
    settings = record.config.get("checkpointing", {})
    known = built_in_metrics.get(record.algorithm, {})
    metric = settings.get("metric_name") or next(iter(known), None)
    higher_is_better = settings.get("higher_is_better")
    if higher_is_better is None and metric:
        higher_is_better = known.get(metric)
    if metric is None or higher_is_better is None:
        raise UserError("These checkpoints do not say which metric ranks them. Leave out --best, and name one of them.")
    return Ranking(metric, higher_is_better)


def _last_sound_step(log: Sequence[Mapping[str, Any]], latest: Checkpoint) -> int:
    """The last step from before the divergence, if the log ends in one. Otherwise the latest checkpoint's step."""
    health = DivergenceMonitor()
    for row in log:
        health.add(row["step"], row)
    return latest.record.step if health.is_sound else health.sound_step
