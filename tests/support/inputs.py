"""What a command makes of its rows, given the settings that a user would type."""

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.config.compose import compose
from nemo_rl.run.rows import load_examples, load_pairs, load_problems
from tests.support import templates
from tests.support.data import write

_LOADERS = {"grpo": load_problems, "sft": load_examples, "dpo": load_pairs}


class Inputs:
    """A model of 2,048 positions with a token for each character, and a folder for rows."""

    def __init__(self, model, folder):
        self.model, self.folder = model, folder

    def overrides(self, rows, *more):
        """`rows` are dicts, or a `data_path`."""
        path = write(self.folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return [f"policy.model_name={self.model}", f"data.train.data_path={path}", *more]

    def prepared(self, command, rows, *overrides, **settings):
        """`settings` are config sections, for values that are awkward to type."""
        job = compose(ALGORITHMS[command], self.overrides(rows, *overrides), settings or None)
        return _LOADERS[command](job, ModelInfo.open(job.policy))

    def shown(self, command, rows, *overrides, **settings):
        return texts(self.prepared(command, rows, *overrides, **settings).train)


def texts(examples):
    """Each prompt or example as text, with its targets in brackets and a bar between its sequences."""
    return [
        "|".join(templates.shown(sequence.ids, sequence.mask) for sequence in example.sequences())
        if hasattr(example, "sequences")
        else templates.shown(example.tokens)
        for example in examples
    ]


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}
