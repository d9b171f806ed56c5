"""Run folders with made-up logs, for the tests of `nemo-rl compare`."""

from nemo_rl.tracking.folder import METRICS, ROLLOUTS, RunFolder


def record(name, config, metrics, rollouts=(), validation=()):
    with RunFolder(str(name)) as folder:
        folder.begin(config, 0)
        folder.append(METRICS, metrics, redact=False)
        folder.append(ROLLOUTS, rollouts)
        folder.append("validation.jsonl", validation)
    return folder.path


def sample(step, **fields):
    return {"step": step, "group": 0, "prompt": "question", "completion": "answer", "reward": 1.0} | fields


def accuracy(set_name, value, stderr=0.03, is_binary=True):
    """The validation metrics of a set, or the overall ones if the name is None."""
    prefix = "validation/" if set_name is None else f"validation/{set_name}/"
    metrics = {"accuracy": value, "accuracy_stderr": stderr, "accuracy_is_binary": int(is_binary), "problems": 100}
    return {prefix + name: metric for name, metric in metrics.items()}


def record_evaluation(name, model, metrics, **policy):
    config = {"policy": {"model_name": model, **policy}}
    return record(name, config, [{"step": 0, **metrics}], [sample(0, decoding="greedy")])
