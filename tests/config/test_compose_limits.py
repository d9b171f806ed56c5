"""Small configs that stand for huge or endless ones."""

import pytest
import yaml

import nemo_rl
from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.cli import main
from nemo_rl.config.compose import compose


def levels(first, repeat, count=4):
    """Each level has the one before it nine times. Four are few enough that a reader without a limit ends too."""
    return f"a0: {first}\n" + "".join(f"a{n + 1}: {repeat(n)}\n" for n in range(count))


ALIASES = levels("&a0 [x, x]", lambda n: f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]")
FILES = {
    "aliases": (ALIASES, "line 5: aliases repeat"),
    "merges": (levels("&a0 {x: 1}", lambda n: f"&a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}"), "aliases repeat"),
    "self-alias": ("grpo: {seed: 1}\npolicy: &p {tokenizer: *p}", "line 2: the alias *p stands inside"),
    "self-merge": ("policy: &p {<<: *p}", "the alias *p stands inside"),
    "deep": ("policy: " + "[" * 2000 + "]" * 2000, "line 1 is nested"),
    "deep aliases": (levels("&a0 [x]", lambda n: f"&a{n + 1} {'[' * 20}*a{n}{']' * 20}", 9), "is nested"),
    "interpolations": (levels("x", lambda n: f"${{a{n}}}" * 9), "interpolations repeat"),
    "circle": ("a: ['${b}']\nb: ['${a}']", "leads in a circle"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("command", [["grpo", "--cfg", "job", "--config"], ["import", "--out", "out.yaml"]])
def test_a_file_that_would_expand_without_bound_is_refused_in_one_line(tmp_path, monkeypatch, capsys, command, name):
    text, cause = FILES[name]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(text)
    assert main([*command, "job.yaml"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_the_python_api_refuses_such_a_file_and_the_dict_that_it_loads_as(tmp_path):
    (tmp_path / "job.yaml").write_text(ALIASES)
    with pytest.raises(nemo_rl.UserError, match="aliases repeat"):
        nemo_rl.train("grpo", tmp_path / "job.yaml")
    for text in (ALIASES, FILES["self-alias"][0]):
        with pytest.raises(nemo_rl.UserError, match="contains itself, or is far too large"):
            nemo_rl.train("grpo", yaml.safe_load(text))


def test_an_override_of_a_recipe_is_yaml_too(tmp_path, capsys):
    (tmp_path / "recipe.yaml").write_text("grpo: {seed: 1}")
    assert main(["import", str(tmp_path / "recipe.yaml"), "policy=&p [*p]", "--out", str(tmp_path / "out.yaml")]) == 1
    assert "The override of policy, line 1: the alias" in capsys.readouterr().err


def test_ordinary_aliases_and_interpolations_are_expanded(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "data: {train: &rows {data_path: a.jsonl, input_key: ask}, validation: {<<: *rows, data_path: b.jsonl}}\n"
        "logger: {wandb: {name: '${data.train.data_path}', group: '${.name}'}}"
    )
    job = compose(GRPOJob, [], str(tmp_path / "job.yaml"))
    assert (job.data.validation.input_key, job.logger.wandb.group) == ("ask", "a.jsonl")
