"""The numbers that sum a run up in `nemo-rl compare`: its final metrics, its keys, and the time of each phase.

It knows no algorithm. It has the main standard metrics, and all custom metrics, that the runs have logged.
"""

from collections.abc import Sequence

from nemo_rl.cli.compare.labels import MODEL_KEY, differing_keys
from nemo_rl.cli.compare.runs import LoggedRun, metric_names, split_by_meaning
from nemo_rl.cli.compare.tables import Table
from nemo_rl.tracking.metrics import STEP_TIME, TIMING_PREFIX, TOKENS_PER_SECOND
from nemo_rl.tracking.set_metrics import overall_custom_metrics, set_names

MAIN_METRICS = {
    "train/reward": "Reward",
    "validation/accuracy": "Validation accuracy",
    "validation/reward": "Validation reward",
    "train/turns_per_sample": "Turns an episode",
    "train/loss": "Loss",
    "critic/loss": "Critic's loss",
    "critic/explained_var": "Critic's explained variance",
    "validation/val_loss": "Validation loss of SFT",
    "validation/loss": "Validation loss",
    "train/accuracy": "Training accuracy",
    "train/token_mult_prob_error": "Generator drift (1 is none)",
    STEP_TIME: "Seconds a step",
}
# The labels of the standard phases of a step. Any other phase is labelled with its name.
_PHASE_LABELS = {
    "generation": "generation",
    "reward_calculation": "reward",
    "policy_and_reference_logprobs": "logprobs",
    "teacher_logprobs": "teacher",
    "value_inference": "values",
    "value_training": "critic",
    "policy_training": "training",
    "refit": "refit",
    "checkpointing": "checkpoints",
}
# These timings overlap the phases, so the bars of time per phase leave them out.
_OVERLAPPING_TIMINGS = ("total_step_time", "waiting_for_rollouts", "waiting_for_oldest", "generator_idle")


def summary_tables(runs: Sequence[LoggedRun]) -> list[Table]:
    """The final metrics and the differing keys, first of the training runs and then of the evaluations."""
    tables = []
    if training := {number: run for number, run in enumerate(runs) if not run.is_evaluation}:
        group = list(training.values())
        for title, fields in (("Final metrics", _final_metrics(group)), ("Keys that differ", differing_keys(group))):
            tables.append(Table(title, list(training), list(fields.items()), runs_are_rows=False))
    if evaluations := {number: run for number, run in enumerate(runs) if run.is_evaluation}:
        group = list(evaluations.values())
        # The label has the model, and the table of results has the accuracy and the names of the sets.
        shown_elsewhere = (MODEL_KEY, "step", "validation/accuracy", "data.validation")
        for title, fields in (
            ("Metrics of evaluations", _final_metrics(group)),
            ("Keys of evaluations that differ", differing_keys(group)),
        ):
            kept = [(name.removeprefix("validation/"), fields[name]) for name in fields if name not in shown_elsewhere]
            tables.append(Table(title, list(evaluations), kept, runs_are_rows=True))
    return [table for table in tables if table.fields]


def metric_label(metric: str, is_pair_accuracy: bool) -> str:
    """What a row or a chart of the metric is called."""
    return f"{metric} (pairs)" if is_pair_accuracy else metric


def _final_metrics(runs: Sequence[LoggedRun]) -> dict[str, list[str]]:
    """The last value of each metric that is shown, and the totals of the counts of failures."""
    table = {"step": ["none yet" if run.last_step is None else f"{run.last_step:,}" for run in runs]}
    logged = metric_names(runs)
    breakdowns = [f"train/{name}/reward" for name in set_names(logged, "train")]
    breakdowns += [name for name in logged if name.startswith(("train/rewards/", "validation/pass@"))]
    for metric in (*MAIN_METRICS, *breakdowns, *all_custom_metrics(logged), TOKENS_PER_SECOND):
        for is_pair_accuracy, curves in split_by_meaning(runs, metric).items():
            cells = ["" if (value := curve.final()) is None else format_number(value) for curve in curves]
            if any(cells):
                table[metric_label(metric, is_pair_accuracy)] = cells
    for metric in ("train/reward_failures", "validation/reward_failures", "train/tool_failures"):
        totals = [run.curve(metric).finite_values().sum() for run in runs]
        if any(totals):
            table[f"{metric}, in all"] = [format_number(total) for total in totals]
    return table


def all_custom_metrics(logged: Sequence[str]) -> list[str]:
    """The metrics of training and of validation that a user's algorithm has added."""
    return overall_custom_metrics(logged, "train") + overall_custom_metrics(logged, "validation")


def seconds_per_phase(runs: Sequence[LoggedRun]) -> dict[int, dict[str, float]]:
    """By the number of each run that has timed a step: the mean seconds of each phase, by the phase's label."""
    timed = [name.removeprefix(TIMING_PREFIX) for name in metric_names(runs) if name.startswith(TIMING_PREFIX)]
    phases = [phase for phase in _PHASE_LABELS if phase in timed]
    phases += [phase for phase in timed if phase not in _PHASE_LABELS and phase not in _OVERLAPPING_TIMINGS]

    def mean_seconds(run: LoggedRun, phase: str) -> float:
        seconds = run.curve(TIMING_PREFIX + phase).finite_values()
        return float(seconds.mean()) if len(seconds) else 0.0

    return {
        number: {_PHASE_LABELS.get(phase, phase): mean_seconds(run, phase) for phase in phases}
        for number, run in enumerate(runs)
        if any(TIMING_PREFIX + phase in run.curves for phase in phases)
    }


def format_number(value: float) -> str:
    """Four significant digits, or a whole number with separators."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
