"""Loading a user's code by name, and copying it to a process that cannot import it."""

import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest

from nemo_rl.envs.math import is_correct
from nemo_rl.errors import UserError
from nemo_rl.runtime.user_code import load_object, object_digest, pickled
from tests.support.jobs import ROOT

LOSS = """
from __future__ import annotations
import dataclasses, functools, pydantic
import helper, parts.scale
from helper import Offset

class Settings(pydantic.BaseModel):
    inner: Inner

class Inner(pydantic.BaseModel):
    value: int

@dataclasses.dataclass
class Pair:
    first: int

@functools.cache
def total(n):
    return n + total(n - 1) if n else 0

def loss(n):
    return [Settings(inner={"value": n}).inner.value, Pair(n).first, total(n), helper.twice(n), Offset().value]
"""
HELPER = """
import parts.scale

class Offset:
    value = 7

def twice(n):
    return n * parts.scale.FACTOR
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts").mkdir()
    Path("parts/scale.py").write_text("import helper\nFACTOR = 2")
    Path("helper.py").write_text(HELPER)
    Path("mine.py").write_text(LOSS)


def called_elsewhere(payload):
    """Return what the pickled function prints for 3, in a process that has none of the user's files."""
    code = "import sys; from nemo_rl.runtime.user_code import unpickled\n"
    code += "print(unpickled('key', sys.stdin.buffer.read())[0](3)); assert not {'torch', 'numpy'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], input=payload, cwd=ROOT, stdout=subprocess.PIPE, check=True)
    return done.stdout.decode().strip()


def test_each_load_reads_the_file_and_its_neighbours_anew():
    before = list(sys.path), list(sys.meta_path)
    first = load_object("loss_fn.function", "mine.py:loss")
    Path("parts/scale.py").write_text("import helper\nFACTOR = 3")
    second = load_object("loss_fn.function", "mine.py:loss")
    assert second(3) == [3, 3, 6, 9, 7]
    assert object_digest(first.__globals__["Pair"]) == object_digest(second.__globals__["Pair"])
    assert (sys.path, sys.meta_path) == before and "helper" not in sys.modules


def test_a_loaded_function_is_copied_with_its_neighbours():
    loss = load_object("loss_fn.function", "mine.py:loss")
    loss(3)
    assert called_elsewhere(pickled("The loss", [loss])) == "[3, 3, 6, 6, 7]"
    assert not cloudpickle.list_registry_pickle_by_value()


def test_a_module_that_the_caller_has_imported_is_copied_too(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    try:
        import helper

        assert called_elsewhere(pickled("The loss", [lambda n: helper.twice(n)])) == "6"
    finally:
        for name in "helper", "parts", "parts.scale":
            del sys.modules[name]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine.py:los", "mine.py has no function los, which loss_fn.function names. Did you mean loss"),
        ("absent.py:loss", "Cannot import absent.py for loss_fn.function"),
        ("mine.py", "names no function"),
        ("<python>:loss", "Pass it to nemo_rl.train as loss="),
    ],
)
def test_a_wrong_name_is_explained(name, message):
    with pytest.raises(UserError, match=message):
        load_object("loss_fn.function", name)


def test_a_stored_digest_of_a_function_that_uses_the_grader_stays_valid():
    namespace = {"is_correct": is_correct}
    exec("def reward(text): return is_correct(text, '3')", namespace)
    assert object_digest(namespace["reward"]) == "1803a0816f168318"
