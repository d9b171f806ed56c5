"""The manual's commands, links and table of combinations are true."""

import re
import shlex
from pathlib import Path

import pytest

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.algorithms.sft import SFTJob
from nemo_rl.cli import _parse
from nemo_rl.config.compose import compose, expand_sweep
from nemo_rl.errors import UserError
from tests.support.jobs import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
KINDS = ALGORITHMS | {"eval": GRPOJob, "pack": SFTJob}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
FEATURES = {
    "Both workers": "policy.megatron_cfg={enabled:true,pipeline_model_parallel_size:2}",
    "Packing": "policy.sequence_packing.enabled=false",
    "[LoRA]": "policy.lora.enabled=true",
    "[Tools": "env.tools=tools.py:add",
    "[vLLM": "policy.generation.backend=vllm",
    "A generator": "policy.generation.colocated.enabled=true",
    "[Router replay]": "policy.router_replay.enabled=true",
    "[Dynamic sampling]": "grpo.use_dynamic_sampling=true",
    "[Your own loss]": "loss_fn.function=mine.py:loss",
    "[The local runtime]": "cluster.runtime=local",
    "[Rewards]": "env.reward=math",
}
COLUMNS = [["grpo"], ["grpo", "recipe=async"], ["distillation"], ["sft"], ["dpo"], ["rm"]]


def commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).replace("\\\n", " ")
    for line in blocks.splitlines():
        found = re.search(r"(?:examples/run_(\w+)\.py|nemo-rl (\w+))(.*)", line)
        if found and " [" not in line:  # which is a synopsis
            yield [found[1] or found[2], *shlex.split(found[3], comments=True)]


@each_page
def test_each_command_parses_and_its_config_is_valid(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for script in re.findall(r"(?<![\w/])(?:examples|benchmarks|tests)/[\w/]+\.(?:py|yaml)", page.read_text()):
        assert Path(script).is_file()
    for name, arguments in map(_parse, commands(page)):
        kind = KINDS.get(getattr(arguments, "algorithm", name))
        if kind and (arguments.config is None or Path(arguments.config).exists()):
            is_sweep = getattr(arguments, "multirun", False)
            for overrides in expand_sweep(GRPOJob, arguments.overrides) if is_sweep else [arguments.overrides]:
                assert isinstance(compose(kind, overrides, arguments.config), kind)


@each_page
def test_each_link_leads_to_its_file_and_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("feature", FEATURES)
def test_a_combination_is_refused_where_the_table_says_no(feature):
    rows = (ROOT / "docs/combinations.md").read_text().splitlines()
    [row] = [row for row in rows if row.startswith(f"| {feature}")]
    for (name, *overrides), cell in zip(COLUMNS, row.split("|")[2:-1], strict=True):
        if cell.startswith(" no"):
            with pytest.raises(UserError, match=r"would be ignored|needs"):
                compose(KINDS[name], [*overrides, FEATURES[feature]], None)
        else:
            assert isinstance(compose(KINDS[name], [*overrides, FEATURES[feature]], None), KINDS[name])
