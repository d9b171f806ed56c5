"""What tells runs apart: the config keys that differ, and a short label for each run."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from nemo_rl.cli.compare.runs import LoggedRun
from nemo_rl.tracking.samples import shorten

MODEL_KEY = "policy.model_name"
# These keys say where a run's files are, so they always differ between runs.
_LOCATION_KEYS = ("logger.log_dir", "logger.wandb.name", "checkpointing.checkpoint_dir")
_FEW_KEYS = 3  # if more keys differ, a label has only the keys that are needed to tell the runs apart
_LONGEST_VALUE = 40  # in a label, in characters
_VAGUE_NAMES = ("enabled", "name", "model", "dim", "alpha")  # a label has these with their section: `lora.enabled`


def differing_keys(runs: Sequence[LoggedRun]) -> dict[str, list[str]]:
    """For each config key that differs between the runs, each run's value as JSON, or "" if it lacks the key.

    A run takes no part in comparing the keys that its algorithm lacks, as SFT lacks `policy.generation`, or the keys of
    a data set that it lacks. A key that one run lacks and another leaves null does not differ.
    """
    algorithms = [run.sections for run in runs]
    sets_by_run = [run.set_prefixes() for run in runs]
    all_sets = set[str]().union(*sets_by_run)
    table = {}
    for key in dict.fromkeys(key for run in runs for key in run.config):
        cells = [_value_as_json(run, key) for run in runs]
        having_key = {algorithm for algorithm, cell in zip(algorithms, cells, strict=True) if cell}
        owning_sets = {prefix for prefix in all_sets if key.startswith(prefix)}
        compared = set()
        for cell, algorithm, sets in zip(cells, algorithms, sets_by_run, strict=True):
            # Every algorithm takes any key under `kwargs`, but stores only those that were given.
            could_have_key = algorithm in having_key or ("kwargs." in key and key.partition(".")[0] in algorithm)
            if cell or (could_have_key and owning_sets <= sets):
                compared.add(cell or "null")
        if len(compared) > 1 and key not in _LOCATION_KEYS:
            table[key] = cells
    return table


def label_parts(runs: Sequence[LoggedRun]) -> list[list[str]]:
    """For each run, the parts of a label that no other run has, such as `["lr=1e-05", "seed=2"]`.

    An evaluation is labelled by its model, a sweep's job by the keys that differ within the sweep, and any other run by
    its name. Evaluations and other runs get the keys that differ between them too, the latter only if those are few
    and the algorithm is the same. Beside training runs, an evaluation's label begins with "eval of".
    """
    peers = defaultdict[Path | str, list[LoggedRun]](list)
    for run in runs:
        in_sweep = run.folder.name.isdigit()
        peers["evaluations" if run.is_evaluation else run.folder.parent if in_sweep else "others"].append(run)

    parts_by_name = {}
    for kind, group in peers.items():
        keys = {key: cells for key, cells in differing_keys(group).items() if not key.startswith("logger.")}
        if kind == "evaluations":
            keys.pop(MODEL_KEY, None)
            openings = [[str(run.config.get(MODEL_KEY, run.name))] for run in group]
            settings = _settings(keys, known=[opening[0] for opening in openings])
            if len(peers) > 1:
                openings = [[f"eval of {model}"] for (model,) in openings]
        elif kind == "others":
            openings = [[run.name] for run in group]
            is_one_algorithm = len({run.sections for run in group if run.config}) <= 1
            settings = _settings(keys if is_one_algorithm else {}, known=[run.name for run in group])
        else:
            openings = [[run.name] if len(peers) > 1 or not keys else [] for run in group]
            settings = _settings(keys, known=[""] * len(group))
        for run, opening, run_settings in zip(group, openings, settings, strict=True):
            parts_by_name[run.name] = opening + run_settings

    counts = Counter(map(tuple, parts_by_name.values()))
    unique = []
    for run in runs:
        parts = parts_by_name[run.name]
        unique.append(parts if counts[tuple(parts)] == 1 and parts else [*parts, run.name])
    return unique


def labels(runs: Sequence[LoggedRun]) -> list[str]:
    """Each run's label on one line, such as `lr=1e-05 seed=2`."""
    return [" ".join(parts) for parts in label_parts(runs)]


def _settings(keys: Mapping[str, list[str]], known: Sequence[str]) -> list[list[str]]:
    """For each run, `key=value` for the keys that its label needs. `known` is what each label says already."""
    chosen = list(keys) if len(keys) <= _FEW_KEYS else _telling_keys(keys, known)
    settings: list[list[str]] = [[] for _ in known]
    for key in chosen:
        short_key = _short_key(key, chosen)
        having = [number for number, cell in enumerate(keys[key]) if cell]
        for number, value in zip(having, _short_values([keys[key][number] for number in having]), strict=True):
            settings[number].append(f"{short_key}={value}")
    return settings


def _telling_keys(keys: Mapping[str, list[str]], known: Sequence[str]) -> list[str]:
    """Few keys that tell the runs apart as well as all the keys do. Keys with many different values are preferred."""
    chosen = set()
    identities: list[tuple[str, ...]] = [(text,) for text in known]
    for key in sorted(keys, key=lambda key: -len(set(keys[key]))):
        refined = [(*identity, cell) for identity, cell in zip(identities, keys[key], strict=True)]
        if len(set(refined)) > len(set(identities)):
            chosen.add(key)
            identities = refined
    return [key for key in keys if key in chosen]


def _short_key(key: str, all_keys: Sequence[str]) -> str:
    """The shortest end of a key that says enough and that ends no other key, such as `lr` or `math.weight`."""
    parts = key.split(".")
    shortest = 2 if parts[-1] in _VAGUE_NAMES else 1
    if parts[0] == "data" and len(parts) > 3:  # from the name of the data set on
        shortest = len(parts) - 2
    for length in range(shortest, len(parts)):
        ending = ".".join(parts[-length:])
        if not any(other != key and other.endswith(f".{ending}") for other in all_keys):
            return ending
    return key


def _short_values(cells: Sequence[str]) -> list[str]:
    """The values of one key, without quotes. Long values lose the folder that they share, and then their middle."""
    values = [json.loads(cell) for cell in cells]
    texts = []
    for value, cell in zip(values, cells, strict=True):
        if isinstance(value, list):
            texts.append(f"[{','.join(map(str, value))}]")
        else:
            texts.append(value if isinstance(value, str) else cell)
    if max(map(len, texts)) > _LONGEST_VALUE:
        folders = zip(*(text.split("/")[:-1] for text in texts), strict=False)
        shared = len(list(takewhile(lambda names: len(set(names)) == 1, folders)))
        texts = [text.split("/", shared)[-1] for text in texts]
    return [shorten(text, _LONGEST_VALUE) for text in texts]


def _value_as_json(run: LoggedRun, key: str) -> str:
    return json.dumps(run.config[key], ensure_ascii=False, default=str) if key in run.config else ""
