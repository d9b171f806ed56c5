"""Rules for the optimizer and its schedule, which NeMo RL keeps in one place for each worker."""

from typing import Any

from nemo_rl.cli.importer.recipe import Recipe
from nemo_rl.cli.importer.verdicts import AS_HERE, Entry, Fate, carry, dropped, refused, translated

_SCHEDULER = "policy.scheduler."
_MEGATRON = "policy.megatron_cfg."
# They take AdamW's arguments, and compute the same.
_ADAMW = ("FusedAdam",)


def name(entry: Entry) -> Fate:
    if str(entry.value).endswith(_ADAMW):
        return translated({entry.key: "torch.optim.AdamW"}, "its state is kept in float32")
    if str(entry.value).startswith("torch.optim."):
        return carry(entry)
    return Fate("carried", {entry.key: entry.value}, warning=f"{entry.value} must be installed.")


def megatron_optimizer(entry: Entry) -> Fate:
    kinds: dict[str, tuple[str, dict[str, Any]]] = {
        "adam": ("AdamW", {"betas": [entry.beside("adam_beta1", 0.9), entry.beside("adam_beta2", 0.999)]}),
        "sgd": ("SGD", {"momentum": entry.beside("sgd_momentum", 0.9)}),
    }
    if entry.value not in kinds:
        return refused("the Megatron worker takes Adam or SGD")
    kind, own = kinds[entry.value]
    own |= {"eps": entry.beside("adam_eps", 1e-8)} if entry.value == "adam" else {}
    values = {f"policy.optimizer.kwargs.{key}": value for key, value in own.items()}
    return translated({"policy.optimizer.name": f"torch.optim.{kind}", **values})


def torch_schedule(entry: Entry) -> Fate:
    """A list of torch's schedulers with their milestones: perhaps a linear warm-up, and then one more."""
    parts = entry.value if isinstance(entry.value, list) else [entry.value] if entry.value else []
    phases = [(own["name"].rpartition(".")[2], own.get("kwargs") or {}) for own in parts if "name" in own]
    milestones, values = [step for own in parts for step in own.get("milestones", [])], dict[str, Any]()
    if phases and phases[0][0] == "LinearLR" and phases[0][1].get("end_factor", 1) == 1:
        settings = phases.pop(0)[1]
        steps = settings.get("total_iters", 5)
        if milestones != [steps] * bool(phases):
            return refused("a warm-up that does not end at its milestone is not offered")
        values = _warm_up(entry.recipe, steps, settings.get("start_factor", 1 / 3))
    match phases:
        case [] | [("ConstantLR", {"factor": 1})]:
            pass
        case [("CosineAnnealingLR", settings)]:
            floor = settings.get("eta_min", 0) / entry.recipe.get("policy.optimizer.kwargs.lr")
            values |= _decay(entry.recipe, "cosine", settings["T_max"], floor)
        case [("LinearLR", {"start_factor": 1} as settings)]:
            values |= _decay(entry.recipe, "linear", settings.get("total_iters", 5), settings["end_factor"])
        case _:
            return refused("a schedule here is a linear warm-up, and then constant, linear or cosine")
    return translated(values) if values else dropped(AS_HERE)


def megatron_schedule(entry: Entry) -> Fate:
    recipe, rate = entry.recipe, entry.recipe.get(_MEGATRON + "optimizer.lr")
    steps = entry.beside("lr_warmup_iters", 0)
    values = _warm_up(recipe, steps, entry.beside("lr_warmup_init", 0) / rate) if steps else {}
    if entry.value in ("linear", "cosine"):
        end, floor = entry.beside("lr_decay_iters"), recipe.get(_MEGATRON + "optimizer.min_lr", 0) / rate
        values |= _decay(recipe, entry.value, end and end - steps, floor)
    elif entry.value != "constant":
        return refused("the rate here is constant, or decays linearly or by a cosine")
    return translated(values) if values else dropped(AS_HERE)


def _warm_up(recipe: Recipe, steps: int, start: float) -> dict[str, Any]:
    values = {"warmup_steps": steps * _optimizer_steps(recipe), "warmup_start_ratio": _rounded(start)}
    return {_SCHEDULER + key: value for key, value in values.items() if steps}


def _decay(recipe: Recipe, shape: str, steps: int | None, floor: float) -> dict[str, Any]:
    values = {"name": shape, "decay_steps": steps and steps * _optimizer_steps(recipe), "min_lr_ratio": _rounded(floor)}
    return {_SCHEDULER + key: value for key, value in values.items()}


def _optimizer_steps(recipe: Recipe) -> int:
    """In a step. NeMo RL's schedules count steps, and ours count these."""
    loop = recipe.sections[recipe.algorithm]
    rollouts = loop.get("num_prompts_per_step", 0) * loop.get("num_generations_per_prompt", 1)
    return max(1, rollouts // recipe.get("policy.train_global_batch_size", rollouts or 1))


def _rounded(ratio: float) -> float:
    return float(f"{ratio:.12g}")
