import os
import tracemalloc

import pytest

from nemo_rl.chat.tokenizer import PLAIN_TEMPLATE, fingerprint
from nemo_rl.data import parallel
from nemo_rl.errors import UserError
from tests.support.data import load, shown, tokenizer, write


def rows(count):
    return [{"question": f"q{n}", "answer": str(n)} for n in range(count)]


def test_the_cache_is_reused_until_data_tokenizer_or_settings_change(tmp_path):
    path, cache = write(tmp_path / "a.jsonl", rows(2)), tmp_path / "cache"
    first = shown(load(path, cache_dir=str(cache)))
    (file,) = cache.iterdir()
    inode = file.stat().st_ino
    assert (shown(load(path, cache_dir=str(cache))), file.stat().st_ino) == (first, inode)

    for settings in (
        {"system_prompt": "s"},
        {"everything": True},
        {"tokenizer": tokenizer("{{ messages | map(attribute='content') | join }}")},
    ):
        assert shown(load(path, cache_dir=str(cache), **{"everything": "tokenizer" in settings} | settings)) != first
    before = os.stat(path)
    write(tmp_path / "a.jsonl", rows(2)[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time
    assert shown(load(path, cache_dir=str(cache))) == first[::-1]


@pytest.mark.parametrize("kept", [0, 5, 60, -1])
def test_a_cache_that_was_cut_short_is_built_again(tmp_path, kept):
    path, cache = write(tmp_path / "a.jsonl", rows(3)), tmp_path / "cache"
    first = shown(load(path, cache_dir=str(cache)))
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:kept])
    assert shown(load(path, cache_dir=str(cache))) == first


def test_a_failure_leaves_no_cache_and_an_unwritable_one_names_its_key(tmp_path):
    path = write(tmp_path / "a.jsonl", [*rows(3), {}])
    with pytest.raises(UserError, match="line 4"):
        load(path, cache_dir=str(tmp_path / "cache"))
    assert not any((tmp_path / "cache").iterdir())
    with pytest.raises(UserError, match=r"Set data\.cache_dir"):
        load(path, cache_dir=path)


def process_id(_):
    return os.getpid()


@pytest.mark.slow
def test_processes_take_over_and_give_what_one_would(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", rows(3000))
    monkeypatch.setattr(parallel, "SERIAL_SECONDS", 1e9)
    alone = load(path, cache_dir=str(tmp_path / "one"))
    monkeypatch.setattr(parallel, "SERIAL_SECONDS", -1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    shared = load(path, cache_dir=str(tmp_path / "many"))
    assert (shown(shared), shared.summaries) == (shown(alone), alone.summaries)
    assert [pid == os.getpid() for pid in parallel.ordered_map(process_id, iter(range(3)))] == [True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(parallel, "SERIAL_SECONDS", 1e9)
    line = '"[5, 6]",' + "x" * 999 if name == "a.csv" else '{"input_ids": [5, 6], "note": "' + "x" * 999 + '"}'

    def peak(count):
        texts = {"a.json": "[" + ",".join([line] * count) + "]", "a.jsonl": f"{line}\n" * count}
        (tmp_path / name).write_text(texts.get(name) or "input_ids,note\n" + f"{line}\n" * count)
        tracemalloc.start()
        try:
            assert len(load(tmp_path / name).train) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(6000) < 1.2 * peak(1500)


def test_the_fingerprints_that_checkpoints_store_do_not_change(tmp_path):
    summary = load(write(tmp_path / "a.jsonl", rows(2))).summaries["data.train"]
    assert (summary.ordered_digest[:16], summary.digest[:16]) == ("61aa07391669b816", "454daef86fabce18")
    assert fingerprint(tokenizer(PLAIN_TEMPLATE)).startswith("1d61ef65f21d3081")
