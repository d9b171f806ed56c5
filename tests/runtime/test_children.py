"""`ChildProcess`. tests/envs/rewards/test_pool.py checks that a child dies with a killed parent."""

import pytest

from nemo_rl.runtime.children import ChildDied, ChildProcess, ChildTimedOut

CHILD = """
import os, time
from nemo_rl.runtime.children import init_child_process

parent = init_child_process()
while True:
    parent.send(eval(parent.receive()))
"""


@pytest.fixture
def child(tmp_path, monkeypatch):
    (tmp_path / "evaluator.py").write_text(CHILD)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("WITHHELD", "1")
    with ChildProcess("evaluator", "first", "second", without_variables=["WITHHELD"]) as process:
        yield process
    assert not process.alive


def test_a_child_answers_and_an_exception_that_it_sends_is_raised(child):
    assert child.ask("parent.arguments, os.getenv('WITHHELD')") == (["first", "second"], None)
    with pytest.raises(TimeoutError, match="the child's"):
        child.ask('TimeoutError("the child\'s")')
    assert child.alive


@pytest.mark.parametrize(
    ("code", "seconds", "error"), [("time.sleep(99)", 0.1, ChildTimedOut), ("os._exit(0)", None, ChildDied)]
)
def test_a_child_that_hangs_or_exits_is_ended(child, code, seconds, error):
    with pytest.raises(error):
        child.ask(code, seconds)
    assert not child.alive
    with pytest.raises(ChildDied):
        child.ask("1")
