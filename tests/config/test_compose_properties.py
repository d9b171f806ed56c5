"""A config that is written loads back the same, and text stays as it was typed."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.base.section import as_yaml
from nemo_rl.config.compose import compose, expand_sweep
from nemo_rl.config.validation import validate

PIECES = [
    "${x}",
    "${",
    "}",
    "\\",
    "1e5",
    "2024_12_01",
    ".5",
    "0x1F",
    "1:30",
    "null",
    "~",
    "no",
    "#",
    ": ",
    "'",
    '"',
    "\n",
]
# OmegaConf has no way to spell ???, its mark for a missing value.
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), min_size=1, max_size=4).map("".join).filter("???".__ne__)
VALUE = TEXT | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)


@pytest.fixture(scope="module")
def default_job():
    return compose(GRPOJob)


@pytest.mark.slow
@settings(max_examples=40)
@given(text=TEXT, tags=st.lists(TEXT, max_size=3), value=VALUE, rate=st.floats(1e-30, 1e30))
def test_a_written_config_loads_back_the_same(tmp_path_factory, default_job, text, tags, value, rate):
    values = default_job.model_dump()
    values["data"]["system_prompt"], values["logger"]["wandb"]["tags"] = text, tags
    values["policy"]["tokenizer"]["chat_template_kwargs"], values["policy"]["max_grad_norm"] = {"x": value}, rate
    job, file = validate(GRPOJob, values), tmp_path_factory.getbasetemp() / "config.yaml"
    file.write_text(as_yaml([job.model_dump()]), "utf-8")
    assert compose(GRPOJob, [], str(file)) == job
    assert yaml.safe_load(file.read_bytes()) == job.model_dump()


@pytest.mark.parametrize("text", ["1e5", "2024_12_01", "1.10", "007", "+3"])
def test_a_name_that_looks_like_a_number_stays_as_it_was_typed(tmp_path, text):
    (tmp_path / "a.yaml").write_text(f"logger:\n  log_dir: {text}\n  wandb: {{tags: [a, {text}]}}\ngrpo: {{seed: 1_0}}")
    typed = [f"logger.log_dir={text}", f"logger.wandb.tags=[a,{text}]", "grpo.seed=1_0"]
    swept = expand_sweep(GRPOJob, [f"logger.log_dir={text},b", *typed[1:]])[0]
    for job in (compose(GRPOJob, typed), compose(GRPOJob, swept), compose(GRPOJob, [], str(tmp_path / "a.yaml"))):
        assert (job.logger.log_dir, job.logger.wandb.tags, job.grpo.seed) == (text, ["a", text], 10)
