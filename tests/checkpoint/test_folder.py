import errno
import resource
import shutil
import signal
import sys
import threading
from contextlib import contextmanager

import pytest

from nemo_rl.checkpoint.config import CheckpointingConfig
from nemo_rl.checkpoint.folder import Checkpoint, Record, begin, find_checkpoint, list_checkpoints, publish, seal
from nemo_rl.checkpoint.retention import DivergenceMonitor, prune
from nemo_rl.errors import UserError
from tests.support import jobs, local

CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate"}
watchers, turn = [], threading.RLock()


def keep_best(folder, keep, higher):
    config = CheckpointingConfig(keep_top_k=keep, metric_name="score", higher_is_better=higher)
    prune(folder, config, print, sound_step=10**6)


def store(folder, step, config, metrics):
    seal(partial := begin(folder, step), Record(step, "sft", config, metrics, "", "", 0, 0, 0, "", ""))
    publish(partial, step)


def _audit(event, arguments):
    if watchers and event in CHANGES and (event != "open" or set(arguments[1] or "") & set("wax+")):
        with turn:  # a save writes in a thread of its own
            if watchers:
                watcher = watchers.pop()  # it may touch files itself
                try:
                    watcher(event, str(arguments[0]))
                finally:
                    watchers.append(watcher)


@pytest.fixture(scope="module", autouse=True)
def _audited():
    sys.addaudithook(_audit)


@contextmanager
def before_each_write(watcher):
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.clear()


@pytest.fixture
def train(model_folder, tmp_path):
    """Keeps one checkpoint. The folder `first` has that of step 1."""

    def until(step, folder):
        settings = [f"sft={{max_num_steps:{step},val_period:0}}", "checkpointing={save_period:1,keep_top_k:0}"]
        local.run("sft", [f"policy.model_name={model_folder()}", f"logger.log_dir={folder}", *settings])
        return [(row["step"], row["train/loss"]) for row in jobs.read_lines(folder / "metrics.jsonl")]

    until(1, tmp_path / "first")
    return until


@pytest.mark.slow
def test_a_kill_at_any_write_leaves_a_whole_checkpoint(train, tmp_path):
    """What a kill would leave is a copy of the folder at that moment."""
    run, copies = shutil.copytree(tmp_path / "first", tmp_path / "run"), []
    with before_each_write(lambda *_: copies.append(shutil.copytree(run, tmp_path / f"kill{len(copies)}"))):
        train(2, run)
    expected = train(3, run)
    assert len(copies) > 20
    assert any(list(copy.glob("checkpoints/.*partial")) for copy in copies)
    assert any(list(copy.glob("checkpoints/.*deleted")) for copy in copies)
    for copy in copies:
        assert list_checkpoints(copy / "checkpoints")
        assert train(3, copy) == expected
        assert sorted(path.name for path in (copy / "checkpoints").iterdir()) == [".lock", "step_3"]


@pytest.mark.slow
def test_a_full_disk_at_any_write_leaves_a_whole_checkpoint(train, tmp_path):
    expected = train(2, tmp_path / "unbroken")
    for allowed in range(100):
        run, writes = shutil.copytree(tmp_path / "first", tmp_path / f"full{allowed}"), []

        def fill(event, path, run=run, writes=writes, allowed=allowed):
            if event not in ("os.remove", "os.rmdir") and path.startswith(str(run)):
                writes.append(path)
                if len(writes) > allowed:
                    raise OSError(errno.ENOSPC, "No space left on device")

        try:
            with before_each_write(fill):
                train(2, run)
            break
        except UserError as error:
            assert "No space left" in str(error)
        assert list_checkpoints(run / "checkpoints")
        assert train(2, run) == expected
    assert 10 < allowed < 99


def test_a_write_that_fails_halfway_is_one_message(train, tmp_path):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    size = (tmp_path / "first/checkpoints/step_1/state/rank_0.safetensors").stat().st_size

    def limit(event, path):
        if path.endswith(".safetensors"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, limits[1]))

    try:
        with before_each_write(limit), pytest.raises(UserError, match="Cannot write the checkpoint"):
            train(2, tmp_path / "first")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in (tmp_path / "first/checkpoints").glob("step_*")] == ["step_1"]
    assert not list((tmp_path / "first/checkpoints").glob(".step_2.partial/*"))
    assert len(train(2, tmp_path / "first")) == 2


@pytest.mark.parametrize(
    ("keep", "higher", "kept"),
    [
        (2, True, [2, 4, 6]),
        (1, True, [4, 6]),
        (1, False, [6]),
        (2, False, [1, 6]),
        (0, True, [6]),
        (None, True, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_the_best_and_the_latest_are_kept(tmp_path, keep, higher, kept):
    for step, value in enumerate([0.2, 0.9, None, 0.9, 0.5, 0.1], 1):
        store(tmp_path, step, {}, {"score": value})
        keep_best(tmp_path, keep, higher)
    assert [checkpoint.record.step for checkpoint in list_checkpoints(tmp_path)] == kept


def test_checkpoints_kept_under_another_rule_or_with_files_added_are_not_deleted(tmp_path):
    for step, keep in enumerate([None, 0, 0, 0], 1):
        store(tmp_path, step, {"checkpointing": {"keep_top_k": keep}}, {})
    (tmp_path / "step_2/mine").touch()
    keep_best(tmp_path, 0, True)
    assert [checkpoint.record.step for checkpoint in list_checkpoints(tmp_path)] == [1, 2, 4]


def test_a_folder_that_another_program_wrote_is_never_deleted(tmp_path, capsys):
    (tmp_path / "step_5").mkdir()
    keep_best(tmp_path, 0, True)
    assert "not a checkpoint of nemo_rl" in capsys.readouterr().out
    assert (tmp_path / "step_5").exists()


def test_a_nested_checkpoint_is_listed_checked_and_pruned_with_the_outer_one(tmp_path):
    for step in (1, 2):
        record = Record(step, "mine", {"policy": {}}, {}, "", "", 0, 0, 0, "", "")
        partial = begin(tmp_path, step)
        (partial / "models/critic/state").mkdir(parents=True)
        (partial / "models/critic/state/tensors").write_text("abc")
        seal(partial / "models/critic", record)
        seal(partial, record)
        publish(partial, step)
    keep_best(tmp_path, 0, True)
    (outer,) = list_checkpoints(tmp_path)
    outer.check_whole()
    assert sorted(outer.nested_files) == ["models/critic/checkpoint.json", "models/critic/state/tensors"]
    assert list(find_checkpoint(outer.path / "models/critic").files) == ["state/tensors"]
    (outer.path / "models/critic/state/tensors").write_text("abd")
    with pytest.raises(UserError, match="is damaged"):
        Checkpoint.open(outer.path).check_whole()


def test_a_step_without_a_training_pass_is_no_sign_of_divergence():
    monitor = DivergenceMonitor()
    monitor.add(1, {"train/loss": 1.0, "train/grad_norm": 1.0})
    monitor.add(2, {"train/loss": 1.0})
    monitor.add(3, {"train/kept": 0})
    assert monitor.is_sound and monitor.sound_step == 1
    monitor.add(4, {"train/loss": None, "train/grad_norm": 1.0})
    assert not monitor.is_sound
