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


def record_chain(folder):
    """Runs of SFT, DPO and GRPO, each with sets of its own, and the evaluations of the first and the last."""
    timed = {"step": 2, "timing/train/policy_training": 0.5}

    def config(algorithm, model, set_name, **policy):
        sets = [{"name": set_name, "data_path": f"{set_name}.jsonl"}]
        data = {"train": sets, "validation": sets, f"only_in_{algorithm}": True}
        return {"policy": {"model_name": model, **policy}, "data": data, algorithm: {"seed": 1}}

    losses = {"validation/val_loss": 1.5, "validation/chats/val_loss": 1.5}
    record(folder / "sft", config("sft", "base", "chats"), [timed | losses])
    ranked = {"validation/loss": 0.6, "validation/accuracy": 0.9, "validation/pairs/accuracy": 0.9}
    record(folder / "dpo", config("dpo", "results/sft", "pairs"), [timed | ranked])
    solved = accuracy(None, 0.4) | accuracy("math", 0.4)
    record(folder / "grpo", config("grpo", "results/dpo", "math", generation={"top_p": 1}), [timed | solved])
    for number, (stage, value) in enumerate([("sft", 0.2), ("grpo", 0.4)]):
        metrics = accuracy(None, value) | accuracy("math", value) | {"validation/pass@4": 0.5}
        record_evaluation(folder / "eval_1" / str(number), f"results/{stage}", metrics, max_grad_norm=number)
