"""`env.gym`: reading actions, showing observations, scoring turns, and whole runs."""

import importlib.util
import pickle
import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import nemo_rl
from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.ppo import PPOJob
from nemo_rl.config.compose import compose
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.content import ContentReader
from nemo_rl.envs.gym.actions import UnreadableAction, action_format
from nemo_rl.envs.gym.game import Game
from nemo_rl.envs.gym.observations import observation_parts, without_escapes
from nemo_rl.envs.program import Program
from nemo_rl.envs.program_source import ProgramSource
from nemo_rl.errors import UserError
from nemo_rl.runtime.user_code import UserImporter
from tests.support import games, jobs, local, programs, tool_model
from tests.support.scripted import call, player

MOVES = {0: "Move left", 1: "Move down", 2: "Move right", 3: "Move up"}
READER = ContentReader(10_000, takes_images=False)
ROWS = [{"seed": "7", "options": '{"level": 2}', "prompt": None}, {"seed": None, "options": None, "prompt": "Pay."}]


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    """A model with room for FrozenLake's prompt, whose turn is one action, or else a word."""
    turns = ["0", "1", "2", "3", "yes"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tool_model, "FOLLOWS", {"<|assistant|>": turns} | {turn: ["<|end|>"] for turn in turns})
        return tool_model.save_model(tmp_path_factory.mktemp("walker"), positions=2048)


@pytest.fixture(scope="module")
def closed_file(tmp_path_factory):
    return tmp_path_factory.mktemp("game") / "closed"


@pytest.fixture(scope="module")
def play(tool_folder, closed_file):
    config = {
        "env.gym": "tests.support.games:Toll",
        "env.gym_kwargs": {"closed_file": str(closed_file)},
        "grpo.max_rollout_turns": 5,
        "policy.generation.max_new_tokens": 70,
    }
    with player(tool_folder(), config, rows=ROWS, size=2, tools=[programs.add]) as play:
        yield play


def script_each_episode(play, monkeypatch):
    """Each turn of the script is then a pair, with a text for each of the two episodes."""
    say = play.engine._say
    monkeypatch.setattr(play.engine, "_say", lambda request, turn: say(request, turn[request.index % 2]))


def said(episode):
    return [message["content"] for message in episode.interaction.messages if message["role"] == "user"]


@pytest.mark.parametrize(
    "text",
    ["1", " **1**.\n", "[1]", "down", "Move Down!", "1: Move down", "Not 2, nor 3.\n**Action:** 1",
     "<action>1</action>", "Action: \\boxed{1}", "Action: down\nSo, action: 1", "I choose 1.", "I will go down.",
     "Action: 1 because it is safe", "Action: 1. This moves me toward the goal.", "**Action: 1.** Row 2 is safe.",
     "To choose an action: I look at the map.\nAction: 1", "To choose an action: look. Action: 1",
     "Action: down, since 2 is a hole", "Action: 1 (it is safe)", "Action: 1 to reach the goal"],
)  # fmt: skip
def test_a_discrete_action_is_read(text):
    assert action_format(spaces.Discrete(4), MOVES).read(text) == 1


@pytest.mark.parametrize(
    "text",
    ["", "4", "-1", "1.5", "1 2", "1 or 2", "left or right", "not left", "move", "2: Move down", "I am in row 1",
     "Action: 1\nAction: 2", "nan", "1e999", "9" * 5000, "[" * 5000, "That is right.", "I won't go down.",
     "I choose 1, then 2.", "I choose 1.5", "I go down, then left.", "I choose 1 to go left.",
     "It will take 3 turns to win.", "I take 2 steps.", "I move 2", "Action: 1 or 2", "Action: 1, then 2",
     "Action: 1. Or 2.", "Action: 1 to 3", "Action: 2 steps down", "Action: 1.5 because", "Action: 7\nAction: 1",
     "Action: left, right", "Action: 1. Action: 2", "Action: none. There are 3 holes."],
    ids=lambda text: text[:20],
)  # fmt: skip
def test_no_action_is_guessed(text):
    with pytest.raises(UnreadableAction):
        action_format(spaces.Discrete(4), MOVES).read(text)


@pytest.mark.parametrize(
    ("space", "text", "action", "wrong"),
    [
        (spaces.Discrete(3, start=-1), "-1", -1, "2"),
        (spaces.Box(-0.7, 0.7, (2,)), "[0.7, -.5]", [np.float32(0.7), -0.5], "0.8, 0"),
        (spaces.Box(-np.inf, np.inf, (1,)), "1e3", [1000], "1e99"),
        (spaces.Box(0, 9, (2, 1), np.int8), "1 2", [[1], [2]], "1 2.5"),
        (spaces.MultiDiscrete([2, 5]), "Action: 1, 4, as 0 failed", [1, 4], "2, 4"),
        (spaces.MultiBinary(3), "1 0 1", [1, 0, 1], "1 0"),
        (spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.Discrete(4)])), "1, 3", {"a": 1, "b": (3,)}, "3, 1"),
        (spaces.Text(5), " crane\n", "crane", "cr ne"),
    ],
)
def test_actions_of_each_space_are_read_into_that_space(space, text, action, wrong):
    actions = action_format(space, {})
    assert space.contains(actions.read(text))
    np.testing.assert_equal(actions.read(text), action)
    with pytest.raises(UnreadableAction):
        actions.read(wrong)


def test_observations_are_readable():
    observation = {"goal": "Go left.", "speed": np.array([0.123456, 1234.5], np.float32), "cards": (np.int64(3), True)}
    assert "".join(observation_parts(observation)) == "goal: Go left.\nspeed: [0.1235, 1234.50]\ncards: [3, True]"
    rendering = "\n\x1b[41mS\x1b[0mF\x1b[35m\x1b[43mY\x1b[0m\x1b[0m\x1b[2K\x1b[38;5;1mZ\x1b[m\n"
    assert without_escapes(rendering, "on red") == (
        "[S]FYZ\nmagenta on yellow: 'Y' in row 1, column 5\ncolour 1: 'Z' in row 1, column 6"
    )


@pytest.mark.parametrize(
    ("name", "lowest", "told"),
    [
        ("FrozenLake-v1", 0, ["1: Move down", "H is a hole", "[S]FFF\nFHFH"]),
        ("Taxi", -10, ["4: Pickup passenger", "|R: | : :G|\n| : | : : |\n| : : : : |\n| | : | : |\n|Y| : |B: |"]),
        ("CliffWalking-v1", -100, ["0: Move up", "x  C  C"]),
        ("Blackjack-v1", -1, ["1: Hit", "current sum"]),
        ("CartPole-v1", 0, ["1: Push cart to the right", "Pole Angle"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Using the latest versioned environment")
def test_gymnasiums_games_explain_themselves(name, lowest, told):
    rules = Game(name, {}).describe()
    prompt = rules.opening(rules.first_observation, has_prompt=False)
    assert [part for part in told if part not in prompt] == []
    assert len(prompt) < 3000 and "\x1b" not in prompt and "href" not in prompt and "`info" not in prompt
    assert (rules.lowest_reward, rules.is_repeatable, rules.warnings) == (lowest, True, ())
    assert rules.start_varies == (name not in ("FrozenLake-v1", "CliffWalking-v1"))
    assert told[0] in rules.opening(rules.first_observation, has_prompt=True)


@pytest.mark.filterwarnings("ignore:.*Using the latest versioned environment")
def test_the_coloured_cells_of_taxi_are_where_gymnasium_has_them():
    game, env = Game("Taxi", {}), gymnasium.make("Taxi")
    row, column, *_ = env.unwrapped.decode(env.reset(seed=3)[0])
    shown = game.start(game.describe(), 3, None, READER).text
    assert re.search(rf"on yellow: '.' in row {row + 2}, column {2 * column + 2}$", shown, re.MULTILINE)


@pytest.mark.filterwarnings("error")
def test_a_function_without_parameters_shows_its_board_and_takes_gymnasiums_settings():
    def lake():
        return gymnasium.make("FrozenLake-v1", is_slippery=False)

    game = Game(lake, {"max_episode_steps": 2})
    assert game.start(game.describe(), 0, None, READER).text.startswith("[S]FFF")
    assert "S[F]FF" in game.act("right", READER).reply.text
    assert game.act("right", READER).truncated
    assert Game(lake, {"render_mode": None}).describe().first_observation == "0"


def test_a_missing_docstring_and_the_default_charset_are_pointed_out():
    members = {"reset": lambda self, seed: ("hi", {}), "step": lambda self, action: ("", 0, True, False, {})}
    bare = type("Bare", (gymnasium.Env,), members | {"action_space": spaces.Text(9)})
    docstring, charset = Game(bare, {}).describe().warnings
    assert "docstring" in docstring and "charset" in charset


@pytest.mark.parametrize("environment", [games.Toll, lambda: gymnasium.make("FrozenLake-v1")])
def test_a_game_given_as_an_environment_is_pointed_to_its_key(environment):
    with pytest.raises(UserError, match=r"env\.gym"):
        Program(environment=environment).describe()


def test_a_game_follows_gymnasium_step_by_step():
    game, env = Game("Pendulum-v1", {"g": 5.0}), gymnasium.make("Pendulum-v1", g=5.0)
    game.start(game.describe(), 3, {"x_init": 1.0}, READER)
    env.reset(seed=3, options={"x_init": 1.0})
    for torque in (1.5, -2.0):
        assert game.act(str(torque), READER).reward == env.step(np.array([torque], np.float32))[1]


class OldLamp(games.Lamp):
    def reset(self):
        return 0


def lamp_with(**members):
    return type("Odd", (games.Lamp,), members)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("FrozenLak-v1", {}, "Did you mean: `FrozenLake`"),
        ("FrozenLake-v1", {"slippery": False}, "slippery"),
        ("FrozenLake-v1", {"render_mode": "human"}, "cannot be shown"),
        (OldLamp, {}, r"Define reset\(self, \*, seed"),
        (lamp_with(metadata={"render_modes": ["ansi"]}), {}, "not text.*render_mode=null"),
        (lambda: {}, {}, "must make a gymnasium.Env"),
        (lamp_with(action_space=spaces.Sequence(spaces.Discrete(2))), {}, "has a Sequence"),
        (lamp_with(action_space=spaces.Box(0, 1, (100, 100))), {}, "more than 64 numbers"),
        (lamp_with(reset=lambda self, seed: (np.zeros(5000), {})), {}, "5,000 numbers"),
        (lamp_with(reset=lambda self, seed: 0), {}, r"not \(observation, info\)"),
        (lamp_with(step=lambda self, action: (0, 0, False, {})), {}, "terminated, truncated"),
        (lamp_with(step=lambda self, action: 1 / 0), {}, "every random action.*ZeroDivisionError"),
    ],
)
def test_a_game_that_cannot_be_played_is_refused_at_the_start(source, settings, message):
    with pytest.raises(UserError, match=message):
        Game(source, settings).describe()


def test_a_game_that_ignores_its_seed_is_noticed():
    game = Game(lamp_with(reset=lambda self, seed: (np.random.default_rng().random(9), {}), steps=0), {})
    assert not game.describe().is_repeatable


def test_each_step_is_a_turn_with_its_reward(play, closed_file):
    closed_file.unlink(missing_ok=True)
    episode = play("<think>win</think>pay 1", "No!", call("add", a=1, b=2), "win")
    first, observation, error = said(episode)
    assert "Say what is to happen." in first and "\nseed 7, {'level': 2}\n" in first
    assert observation == "did pay 1" and error.startswith("Error: Your action cannot be read.")
    assert episode.turn_rewards.tolist() == [-1, -3, 0, -2]
    assert (episode.stop_reason, episode.is_unfinished, len(episode.branches)) == ("finished", False, 1)
    assert episode.score.metrics == {"game_reward": -3, "game_steps": 2, "invalid_actions": 1, "terminated": 1}
    assert closed_file.exists()


def test_a_rows_prompt_replaces_the_description_and_a_group_shares_its_seed(play):
    first, second = play.group("stop", row=1).episodes
    assert said(first) == said(second) and said(first)[0].startswith("Pay.\n\nThe game now")
    assert (first.stop_reason, first.reward, first.score.metrics["terminated"]) == ("finished", -2, 0)


@pytest.mark.parametrize(
    ("turn", "stop_reason", "reward"),
    [
        ("walk", "max_rollout_turns", -10),  # the worst that honest play can do
        (call("add", a=1, b=2), "max_rollout_turns", -10),
        ("No!", "invalid_actions", -14),
        ("<think>walk", "invalid_actions", -14),
        ("w" * 80, "invalid_actions", -14),
        (call("add", a="1" * 80, b=2), "max_new_tokens", -11),
        ("raise", "error", -11),
        ("pay nan", "error", -11),
        ("exit", "crash", -11),
    ],
)
def test_no_way_out_of_a_costly_game_beats_playing_on(play, turn, stop_reason, reward):
    episode = play("walk", turn)
    # The part is what validation reports, and no other episode of a group has lowered it.
    assert (episode.stop_reason, episode.score.first_part, episode.reward) == (stop_reason, reward, reward)
    assert episode.turn_rewards[0] == -2 and episode.is_unfinished == (stop_reason != "max_rollout_turns")


def test_a_game_keeps_its_return_at_the_turn_limit_and_is_floored_only_if_broken_off(play, monkeypatch):
    script_each_episode(play, monkeypatch)
    careful, loser = play.group(("pay 1", "pay 50"), ("pay 0", "win")).episodes
    assert (careful.turn_rewards.tolist(), loser.reward) == ([-1, 0, 0, 0, 0], -52)
    quitter, honest = play.group(("pay -50", "walk"), ("raise", "win")).episodes
    assert quitter.reward == honest.reward == -4


def test_a_turn_that_is_cut_off_is_an_unreadable_action(play):
    episode = play("win" + " " * 80, "win")
    assert (episode.stop_reason, episode.turn_rewards.tolist(), len(episode.branches)) == ("finished", [-3, -2], 1)
    assert "cut off" in said(episode)[1] and episode.score.metrics["invalid_actions"] == 1
    assert not episode.interaction.faults
    (fault,) = play("w" * 80).interaction.faults
    assert "raise policy.generation.max_new_tokens" in fault.cause


def test_a_full_context_is_reported_and_a_stated_reward_does_not_make_it_cheap(tool_folder):
    config = {"env.invalid_action_reward": -0.5, "policy.max_total_sequence_length": 400, "grpo.max_rollout_turns": 50}
    with player(tool_folder(), config | {"env.gym": "tests.support.games:Toll"}) as play:
        episode = play("pay 0")
        play.runner.report([play.group("pay 0")])
    lost_turns = 50 - episode.score.metrics["game_steps"]
    assert (episode.stop_reason, episode.reward) == ("max_total_sequence_length", -2 * lost_turns - 1)
    assert "raise policy.max_total_sequence_length" in play.reports[0].cause


def test_an_unreadable_action_scores_below_the_worst_step_of_another_episode(play, monkeypatch):
    script_each_episode(play, monkeypatch)
    unlucky, unreadable = play.group(("pay 50", "No!"), ("win", "win")).episodes
    assert (unlucky.turn_rewards.tolist(), unreadable.turn_rewards.tolist()) == ([-50, -2], [-51, -2])


@pytest.mark.slow
def test_a_stated_reward_for_unreadable_actions_does_not_make_a_hang_cheap(tool_folder):
    config = {"env.invalid_action_reward": -0.5, "grpo.max_rollout_turns": 4, "env.timeout_seconds": 2}
    with player(tool_folder(), config, gym=games.Toll, reward=lambda completions: [1.0]) as play:
        episode = play("No!", "walk", "hang")
    assert (episode.stop_reason, episode.turn_rewards.tolist()) == ("timeout_seconds", [-0.5, -2, -2 * 2 - 1 + 1])


def test_frames_reach_a_model_that_reads_images_and_are_refused_for_another(image_tool_folder, tool_folder):
    config = {"env.gym": "tests.support.games:Lamp-v0", "env.gym_kwargs.render_mode": "rgb_array"}
    with player(image_tool_folder, config) as play:
        episode = play("2", "1")
    assert [each.image.open().getpixel((0, 0))[0] for each in episode.branches[0].images] == [0, 100]
    assert (episode.turn_rewards.tolist(), list(episode.score.parts)) == ([2, 1], ["Lamp-v0"])
    with pytest.raises(UserError, match="shows pictures"), player(tool_folder(), config):
        pass


def test_a_row_with_a_wrong_seed_is_refused(tool_folder):
    with pytest.raises(UserError, match="seed -1"), player(tool_folder(), rows=[{"seed": -1}], gym=games.Toll):
        pass


@pytest.mark.parametrize("kind", [GRPOJob, PPOJob])
def test_a_game_has_seeds_and_none_of_the_settings_for_sums(kind):
    job = compose(kind, ["env.gym=FrozenLake-v1"])
    assert [dataset.source.dataset_name for dataset in job.data_sets] == ["seeds", "seeds"]
    assert (job.max_new_tokens, job.default_scheduler, job.resolved()["env"]["reward"]) == (256, "constant", None)
    assert compose(kind, config=job.resolved()).resolved() == job.resolved()


def test_each_set_of_a_mixture_may_have_its_own_game():
    sets = [
        {"name": "lake", "dataset_name": "seeds"},
        {"name": "taxi", "env": {"gym": "Taxi"}},
        {"name": "sums", "dataset_name": "arithmetic", "env": {"gym": None}},
    ]
    env = {"gym": "FrozenLake-v1", "gym_kwargs": {"a": 1}, "invalid_action_reward": -1}
    job = compose(GRPOJob, config={"env": env, "data.train": sets})
    games_of_sets = [tuple(getattr(settings.env, key) for key in env) for settings in job.rollout_settings]
    assert games_of_sets == [("FrozenLake-v1", {"a": 1}, -1), ("Taxi", {}, None), (None, {}, None)] * 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.gym=Taxi", "env.user=a.py:b"], "gym and user"),
        (["env.gym=Taxi", "env.environment=a.py:B"], "gym and environment"),
        (["env.gym=Taxi", "env.agent=a.py:b"], "gym would be ignored"),
        (["env.gym=Taxi", "data.train=[{dataset_name:arithmetic}]"], "built-in sums"),
        (["env.gym=game.py"], "game.py:MyGame"),
        (["env.gym_kwargs.a=1"], "ignored without gym"),
        (["env.invalid_action_reward=-1"], "ignored without gym"),
    ],
)
def test_keys_that_do_not_go_with_a_game_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        compose(GRPOJob, overrides)


def test_sets_share_a_process_only_if_their_games_and_servers_are_the_same():
    settings = [{}, {"gym_kwargs": {"a": 1}}, {"mcp_servers": "a"}]
    settings.append({"mcp_servers": [{"command": "a", "env": {"B": "c"}}]})
    sources = [ProgramSource.of(EnvConfig(gym="Taxi", **keys), {}) for keys in settings]
    assert len(set(map(repr, sources))) == len(settings)
    assert pickle.loads(pickle.dumps(sources)) == sources


@pytest.mark.parametrize(("key", "extra"), [("gym", "gym"), ("mcp_servers", "mcp")])
def test_a_missing_package_is_named_with_its_extra(monkeypatch, key, extra):
    source = ProgramSource.of(EnvConfig(**{key: "anything"}), {})
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=f"--extra {extra}"):
        source.load(UserImporter())


def lake_job(model, folder, algorithm, *overrides):
    sizes = "max_num_steps:1,num_prompts_per_step:2,num_generations_per_prompt:4,max_rollout_turns:4,max_val_samples:2"
    keys = [f"policy.model_name={model}", f"logger.log_dir={folder}", f"{algorithm}={{{sizes}}}"]
    return ["env.gym=FrozenLake-v1", *keys, *overrides]


def last_metrics(folder):
    metrics = jobs.read_lines(folder / "metrics.jsonl")[-1]
    assert metrics["train/grad_norm"] > 0 and metrics["train/token_mult_prob_error"] < 1.001
    assert metrics["train/logged/game_steps"] > 1 and metrics["validation/problems"] == 2
    return metrics


@pytest.mark.slow
def test_frozen_lake_trains_from_its_id_and_resumes_only_as_the_same_game(walker, tmp_path):
    overrides = lake_job(walker, tmp_path, "grpo", "grpo.adv_estimator.name=turn_returns")
    local.run("grpo", overrides)
    with pytest.raises(UserError, match=r"env\.gym_kwargs\.is_slippery is False"):
        local.run("grpo", [*overrides, "grpo.max_num_steps=2", "env.gym_kwargs.is_slippery=false"])
    local.run("grpo", [*overrides, "grpo.max_num_steps=2"])
    assert last_metrics(tmp_path)["step"] == 2


@pytest.mark.slow
def test_ppo_trains_on_a_game_and_a_game_from_python_is_evaluated(walker, tmp_path, capsys):
    local.run("ppo", lake_job(walker, tmp_path / "run", "ppo", "checkpointing.enabled=false"))
    last_metrics(tmp_path / "run")
    config = {"policy.model_name": walker, "cluster.runtime": "local", "logger.log_dir": str(tmp_path / "eval")}
    metrics = nemo_rl.evaluate(config | {"grpo.max_val_samples": 3}, gym=lambda: gymnasium.make("Blackjack-v1"))
    assert metrics["validation/problems"] == 3 and metrics["validation/reward_failures"] == 0
    printed = capsys.readouterr().out
    assert re.search(rf"^game_reward +{metrics['validation/logged/game_reward']:.4f} ", printed, re.MULTILINE)
    assert "\ninvalid_actions " in printed and "pass@" not in printed
    assert printed.count("the same for every seed") == 1  # of FrozenLake, and not of Blackjack
