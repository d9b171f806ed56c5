"""What the installed code offers its users, as seen from outside."""

import inspect
import io
import pkgutil
import re
from contextlib import redirect_stdout, suppress

import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.cli import main
from tests.support.jobs import ROOT

FUNCTIONS = ("nemo_rl:train", "nemo_rl:evaluate", "nemo_rl.packing:pack", "nemo_rl.envs.math:is_correct")


def printed(*arguments):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        main(arguments)
    return output.getvalue()


def flags(command):
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", printed(command, "--help").partition("options:")[2])))


def flat(values, prefix=""):
    found = {}
    for key, value in values.items():
        found |= flat(value, f"{prefix}{key}.") if value and isinstance(value, dict) else {prefix + key: value}
    return found


def config(*arguments):
    """Every key, with its value."""
    return flat(yaml.safe_load(printed(*arguments, "--cfg", "job")))


def parameters(function):
    given = inspect.signature(pkgutil.resolve_name(function)).parameters.values()
    return [str(parameter.replace(annotation=parameter.empty)) for parameter in given]


def documented_metrics():
    return re.findall(
        r"^\| `((?:train|validation|packing|timing|performance)/\S+)`", read("docs/reference/metrics.md"), re.M
    )


def read(name):
    return (ROOT / name).read_text()


def last_logits(export):
    """Of an exported model, through its own tokenizer and template."""
    messages = [{"role": "user", "content": "what is 3 + 3?"}]
    inputs = AutoTokenizer.from_pretrained(export).apply_chat_template(messages, return_tensors="pt")
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(export)(inputs["input_ids"]).logits[0, -1].tolist()


def describe():
    commands = re.findall(r"^    (\w+) ", printed("--help"), re.M)
    defaults = {command: config(command) for command in ALGORITHMS}
    recipes = {}
    for path in sorted(ROOT.glob("configs/recipe/*.yaml")):
        command = "sft" if "sft" in yaml.safe_load(path.read_text()) else "grpo"
        data = ["data.train.data_path=rows.jsonl"] * ("???" in path.read_text())
        values = config(*(arguments := [command, f"recipe={path.stem}", *data]))
        recipes[" ".join(arguments)] = {k: v for k, v in values.items() if defaults[command].get(k, ...) != v}
    return {
        "scripts": sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("examples/*.py")),
        "flags": {command: flags(command) for command in commands},
        "defaults": defaults,
        "recipes": recipes,
        "metrics": documented_metrics(),
        "functions": {function: parameters(function) for function in FUNCTIONS},
    }
