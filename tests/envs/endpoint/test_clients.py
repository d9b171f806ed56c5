"""Unchanged agents on the official clients and on the OpenAI Agents SDK. They are in tests/support/client_agents.py."""

import json

import pytest

from tests.support import jobs, local, tool_model
from tests.support.data import write
from tests.support.scripted import call, player

pytestmark = pytest.mark.slow

AGENT = "tests.support.client_agents:agent"
ROWS = [
    {"prompt": "hi", "client": client, "stream": stream}
    for client in ("chat", "responses", "messages", "agents")
    for stream in (False, True)
]
each_client = pytest.mark.parametrize(
    "row", range(len(ROWS)), ids=[row["client"] + ", streamed" * row["stream"] for row in ROWS]
)


def test_every_client_trains(tool_folder, tmp_path):
    """Each step has the group of one row, so each client's metrics stand alone."""
    overrides = [f"policy.model_name={tool_folder(tool_model.PRINTS_EVERYTHING)}", f"env.agent={AGENT}"]
    overrides += [f"data.train.data_path={write(tmp_path / 'rows.jsonl', ROWS)}", f"logger.log_dir={tmp_path / 'run'}"]
    overrides += [f"grpo={{max_num_steps:{len(ROWS)},num_prompts_per_step:1,num_generations_per_prompt:4}}"]
    overrides += ["policy.generation.max_new_tokens=8", "policy.optimizer.kwargs.lr=1e-5", "data.shuffle=false"]
    local.run("grpo", [*overrides, "checkpointing.enabled=false", "env.num_workers=1"])
    metrics = jobs.read_lines(tmp_path / "run" / "metrics.jsonl")
    for row, step in zip(ROWS, metrics, strict=True):
        assert step["train/grad_norm"] > 0 and step["train/tool_calls_per_sample"] > 0, row
        assert step["train/branches_per_sample"] == 1 and not step["train/reward_failures"], row
        assert 1 <= step["train/token_mult_prob_error"] < 1.001, row


@pytest.fixture(scope="module")
def play(tool_folder, tmp_path_factory):
    report = tmp_path_factory.mktemp("clients") / "modules.json"
    config = {"env.agent": AGENT, "env.unfinished_reward": -1, "grpo.max_rollout_turns": 2}
    rows = [row | {"report": str(report)} for row in ROWS]
    with player(tool_folder(), config | {"policy.generation.max_new_tokens": 64}, rows) as play:
        play.report = report
        yield play


@each_client
def test_an_agent_that_raises_on_a_limits_error_is_unfinished(play, row):
    episode = play(call("add", a=1, b=2), row=row)
    assert (episode.stop_reason, episode.score.reward) == ("max_rollout_turns", -1)
    assert not episode.score.failures and not play.reports


@pytest.mark.parametrize(("client", "stream"), [("responses", True), ("agents", False), ("agents", True)])
def test_a_client_that_raises_on_a_turn_that_is_cut_off_is_unfinished(play, client, stream):
    episode = play("x" * 99, row=ROWS.index({"prompt": "hi", "client": client, "stream": stream}))
    assert not episode.score.failures, episode.score.failures[0].traceback
    assert (episode.stop_reason, episode.score.reward) == ("max_new_tokens", -1)


@pytest.mark.parametrize("row", range(1, len(ROWS), 2))
def test_an_episode_finds_its_clients_modules_imported(play, row):
    play("yes", row=row)
    libraries = {module.partition(".")[0] for module in json.loads(play.report.read_text())}
    assert not libraries & {"openai", "anthropic", "agents", "anyio", "httpcore2"}
