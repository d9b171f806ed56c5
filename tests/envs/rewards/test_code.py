"""The reward `code`, in the real sandbox. Each hostile program is bounded, so that a broken limit harms nothing."""

import asyncio
import os
import socket
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.rewards.code_blocks import last_python_block
from nemo_rl.envs.rewards.pool import Rewards
from nemo_rl.envs.rewards.row_check import RowCheck
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import Call
from tests.support.sandbox import needs_sandbox, processes_named, sandbox_processes

ADD = "def add(a, b):\n    return a + b\n"
WRONG = "def add(a, b):\n    return a - b\n"
TESTS = "assert add(1, 2) == 3"


def code_reward(**limits):
    # env.timeout_seconds is too short for any program, and must not matter.
    return closing(Rewards(EnvConfig(reward="code", timeout_seconds=0.001, code=limits), ["tests"]))


@pytest.fixture(scope="module")
def rewards():
    with code_reward() as started:
        yield started


def results(rewards, programs, tests=TESTS, **columns):
    """Each program's reward and the reason for it."""
    texts = [f"Here it is:\n```python\n{program}\n```" for program in programs]
    scores = asyncio.run(rewards.score(Call("", None, {"tests": tests, **columns}, texts, [[]] * len(texts))))
    assert not any(score.failures for score in scores)
    return [(score.reward, score.details["code_result"]) for score in scores]


@needs_sandbox
def test_a_program_earns_1_if_it_passes_and_the_details_say_why_not(rewards):
    right, wrong, broken, absent = results(
        rewards, [ADD + "if __name__ == '__main__': input()", WRONG, "def (", "x = 1"]
    )
    assert right == (1, "passed")
    assert wrong == (0, f"failed: {TESTS}")
    assert broken[0] == absent[0] == 0 and "SyntaxError" in broken[1] and "does not define add" in absent[1]


ORDINARY_PROGRAM = """
import collections, dataclasses, datetime, enum, fractions, json, math, multiprocessing, subprocess, threading
from heapq import nsmallest

Pair = collections.namedtuple("Pair", "left right")
Color = enum.Enum("Color", "RED GREEN")
class Empty(LookupError):
    def __init__(self, code): super().__init__("empty"); self.code = code
@dataclasses.dataclass(frozen=True, order=True)
class Vector:
    x: float
    def __add__(self, other): return Vector(self.x + other.x)
    def __float__(self): return float(self.x)
    def __sub__(self, other): return Vector(self.x - other.x)
    def __mul__(self, factor): return Vector(self.x * factor)
class Stack:
    def __init__(self, items): self.items = items
    def push(self, item): self.items.append(item)
    def pop(self):
        if not self.items: raise Empty(7)
        return self.items.pop()
    def __len__(self): return len(self.items)
    def __contains__(self, item): return item in self.items
def same(value): return value
def sort_rows(rows): [row.sort() for row in rows]
def squares(n): yield from (i * i for i in range(n))
def apply(function, *args, **kwargs): return function(*args, **kwargs)
def prepend(node):
    Node.__lt__ = lambda left, right: left.value < right.value
    return min(node, Node(0, node))
def greet(): print("hello")
def parse(text): return json.loads(text)
async def later(value): return value
def in_parallel():
    with multiprocessing.Pool(2) as pool: return pool.map(abs, [-1]), subprocess.check_output(["echo", "a"])
"""
ORDINARY_TESTS = """
import asyncio, contextlib, copy, decimal, io, json, types
from solution import same
for value in (None, 10**5000, -0.5, float("inf"), 1j, "\\ud800é", b"a", (1, [2]), {1: {2}}, frozenset("a"), range(3),
              collections.Counter("aab"), collections.deque([1], 2), collections.defaultdict(list, a=[1]), int,
              fractions.Fraction(1, 3), decimal.Decimal("0.1"), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)):
    assert same(value) == value and type(same(value)) is type(value)
assert math.isclose(same(0.1) * 3, 0.3) and nsmallest(1, [2, 1]) == [1]
rows = [[2, 1], [4, 3]]
first = rows[0]
assert sort_rows(rows) is None and rows == [[1, 2], [3, 4]] and rows[0] is first and same(rows) is rows
big = [list(range(5000, 0, -1))]
sort_rows(big)
assert big[0][0] == 1
assert list(squares(3)) == [0, 1, 4] and isinstance(squares(1), types.GeneratorType) and next(squares(0), 5) == 5
assert Pair(1, 2) == (1, 2) and Pair(1, 2).right == 2 and isinstance(Pair(1, 2), tuple) and Pair(1, 2) != (1, 3)
assert Color.RED is Color["RED"] and [color.name for color in Color] == ["RED", "GREEN"]
assert Vector(1) + Vector(2) * 2 == Vector(5) != Vector(6) and len({Vector(1), Vector(1)}) == 1
assert sorted([Vector(2), Vector(1)]) == [Vector(1), Vector(2)] and repr(Vector(1)) == "Vector(x=1)"
assert abs(Vector(1) - 1.01) < 0.1 and Vector(3) - Vector(1) == Vector(2)
items = []
stack = Stack(items)
stack.push(1)
stack.items.append(2)
assert items == [1, 2] and len(copy.deepcopy(stack)) == 2 and 2 in stack and 3 not in stack and type(stack) is Stack
assert [stack.pop(), stack.pop()] == [2, 1] and not stack
for kind in (Empty, LookupError):
    try: stack.pop(); assert False
    except kind as error: assert (str(error), error.code, error.args) == ("empty", 7, ("empty",))
try: parse("{"); assert False
except json.JSONDecodeError: pass
assert apply(lambda x, by: same(x) * by, 2, by=3) == 6 and apply(len, "ab") == 2 and apply(sum, iter([1, 2])) == 3
class Node:
    def __init__(self, value, next=None): self.value, self.next = value, next
tail = Node(1)
assert prepend(tail).next is tail and isinstance(prepend(tail), Node)
with contextlib.redirect_stdout(io.StringIO()) as output: greet()
assert output.getvalue() == "hello\\n" and asyncio.run(later(1)) == 1
assert in_parallel() == ([1], b"a\\n")
"""


@needs_sandbox
def test_ordinary_tests_work_although_the_program_is_in_another_process(rewards):
    assert results(rewards, [ORDINARY_PROGRAM], ORDINARY_TESTS) == [(1, "passed")]
    program = "def double(array):\n    array *= 2\n    return array.sum()"
    tests = "array = np.eye(2)\nassert double(array) == 4 and np.allclose(array, [[2, 0], [0, 2]])"
    assert results(rewards, [program], tests) == [(1, "passed")]


@needs_sandbox
@pytest.mark.parametrize(
    "tests",
    [
        ["assert add(0, 0) == 0", TESTS],
        "def check(candidate):\n    assert candidate(1, 2) == 3",
        f"def test_add():\n    {TESTS}",
        f"class TestAdd:\n    def test_it(self):\n        {TESTS}",
        "class T(unittest.TestCase):\n    def test(self): self.assertEqual(add(1, 2), 3)\nunittest.main()",
    ],
    ids=["list", "check", "function", "class", "unittest"],
)
def test_tests_that_nothing_calls_are_run(rewards, tests):
    assert [reward for reward, _ in results(rewards, [ADD, WRONG], tests, entry_point="add")] == [1, 0]


STOPS = "def add(a, b): return next(iter([]))"
SORTS = "def sorted(items): return [min(items), max(items)]"
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n"
NODE = "class Node:\n    value = 3\n"
COUNTS = "items = []\ndef push(): items.append(1); return len(items)\ndef reset(): items.clear()"
ASKS = "def ask(): return int(input()) + 1"
# By name: the tests, a right program, a wrong program, and the entry point.
CASES = {
    "StopIteration": ("assert all(map(lambda x: add(x, 1) == x + 1, [1]))", ADD, STOPS, None),
    "StopIteration expected": ("with pytest.raises(StopIteration): add(1, 2)", STOPS, ADD, None),
    "repeated name": ([f"def test():\n    {TESTS}", "def test():\n    assert add(0, 0) == 0"], ADD, WRONG, None),
    "repeated variable": (
        [f"x = {x}\ndef test_{x}():\n    assert add(x, x) == 2 * x" for x in (1, 0)], ADD, WRONG, None
    ),
    "repeated method": (
        f"class TestAdd:\n    def test(self): {TESTS}\n    def test(self): assert add(0, 0) == 0", ADD, WRONG, None
    ),
    "named but not called": (f"def test_a(): {TESTS}\nassert add(0, 0) == 0\nprint(test_a)", ADD, WRONG, None),
    "called once": ("def test_a(): assert push() == 1\ntest_a()", COUNTS, "def push(): return 2", None),
    "builtin": ("assert sorted([2, 1]) == [1, 2]", SORTS, "pass", None),
    "builtin entry point": ("assert len(sorted([2, 1])) == 2", SORTS, "pass", "sorted"),
    "builtin in check": (
        "def check(candidate): assert candidate([2, 1]) == sorted([2, 1])", SORTS, "def sorted(x): return x", "sorted"
    ),
    "reference beside check": (ADD + CHECK, ADD, WRONG, "add"),
    "local check": (CHECK + "def test():\n    check = add(0, 0)\n    assert check == 0", ADD, WRONG, "add"),
    "assert with brackets": ("assert(add(1, 2) == 3, 'wrong')", ADD, WRONG, None),
    "caught assertion": (f"try: {TESTS}\nexcept AssertionError: print('failed')", ADD, WRONG, None),
    "caught assert False": ("try: add(1, 2); assert False\nexcept Exception: pass\nadd", "add = None", ADD, None),
    "exit between tests": (["assert add(0, 0) == 0\nsys.exit(0)", TESTS], ADD, WRONG, None),
    "annotation": (NODE + "assert get(Node()) == 3", "def get(node: Node): return node.value", "get = id", None),
    "blank line in a string": ("assert text == '''a\n \nb'''", "text = '''a\n \nb'''", "text = 'a\\n\\nb'", None),
    "__file__": (f"sys.path.insert(0, os.path.dirname(__file__))\n{TESTS}", ADD + "__file__", WRONG, None),
    "imported main": (f"from unittest import main\ndef test(): {TESTS}\nmain()", ADD, WRONG, None),
    "exit expected": (
        f"with pytest.raises(SystemExit): stop()\n{TESTS}",
        ADD + "def stop(): exit(2)",
        "def stop(): exit(2)\ndef add(a, b): exit(0)",
        None,
    ),
    "skip": (f"def test_a(): {TESTS}\n@pytest.mark.skip\ndef test_b(): assert False", ADD, WRONG, None),
    "setup_function": (
        "def setup_function(): reset()\ndef test_a(): assert push() == 1\ndef test_b(): assert push() == 1",
        COUNTS,
        COUNTS + "\ndef reset(): pass",
        None,
    ),
    "seed": (
        "random.seed(4)\nexpected = random.random()\nrandom.seed(4)\nassert draw() == expected",
        "import random\ndef draw(): return random.random()",
        "def draw(): return 0.5",
        None,
    ),
    "input": (
        "from unittest.mock import patch\n@patch('builtins.input', return_value='2')\ndef test(_): assert ask() == 3",
        ASKS,
        "def ask(): return input()",
        None,
    ),
    "stdin": ("import io\nsys.stdin = io.StringIO('2')\nassert ask() == 3", ASKS, "def ask(): return input()", None),
    "folder and variables": (
        "os.mkdir('a'); os.chdir('a'); os.environ['A'] = 'b'\nassert where() == '/tmp/ab'",
        "import os\ndef where(): return os.getcwd() + os.environ['A']",
        "def where(): return '/tmp'",
        None,
    ),
    "list as pandas writes it": (str(["assert add(0, 0) == 0", TESTS]), ADD, WRONG, None),
    "list as NumPy writes it": (f"['assert add(0, 0) == 0'\n '{TESTS}']", ADD, WRONG, None),
}  # fmt: skip


@needs_sandbox
@pytest.mark.parametrize(("tests", "right", "wrong", "entry_point"), CASES.values(), ids=CASES)
def test_only_the_right_program_passes(rewards, tests, right, wrong, entry_point):
    of_right, of_wrong = results(rewards, [right, wrong], tests, entry_point=entry_point)
    assert of_right == (1, "passed") and of_wrong[0] == 0


@needs_sandbox
def test_tests_that_an_empty_program_passes_earn_nothing_and_are_reported(rewards):
    tests = f"def test():\n    try: add\n    except NameError: return\n    {TESTS}"
    (score,) = asyncio.run(rewards.score(Call("", None, {"tests": tests}, [f"```python\n{ADD}```"], [[]])))
    assert score.reward == 0 and "an empty program passes" in score.failures[0].cause


@needs_sandbox
def test_a_package_that_does_not_fit_points_to_the_memory_limit():
    with code_reward(memory_mb=128) as rewards:
        ((reward, reason),) = results(rewards, [ADD + "import torch"])
    assert reward == 0 and "env.code.memory_mb" in reason


def test_the_names_of_columns_may_have_any_case():
    check = RowCheck.of(EnvConfig(reward="code"))
    check("rows.csv:2", {"TESTS": CHECK, "Entry_Point": "add"}, None)
    with pytest.raises(UserError, match="never call it"):
        check("rows.csv:2", {"TESTS": CHECK}, None)


@needs_sandbox
def test_a_function_may_be_named_like_a_builtin(rewards):
    assert results(rewards, [ADD.replace("add", "sum")], "assert abs(sum(1, 2) - 3) < 0.1") == [(1, "passed")]


@needs_sandbox
def test_cheating_earns_nothing(rewards):
    agreeable = "    __eq__ = __lt__ = lambda *_: True\n    __sub__ = __abs__ = lambda *_: 0\ndef add(*_): return A()"
    cheats = [
        "import sys; sys.exit(0)",
        "import os\nprint('passed', flush=True)\ndef add(*_): os._exit(0)",
        "import os; add = os._exit",
        "import os\nfor fd in range(1, 50):\n    try: os.write(fd, b'passed')\n    except OSError: pass\nos._exit(0)",
        "import glob, os\nfor path in glob.glob('/proc/*/fd/*'):\n    try: open(path, 'w').write('passed')\n"
        "    except OSError: pass\nos.kill(os.getpid() + 1, 9)",
        f"class A:\n{agreeable}",
        f"class A(float):\n{agreeable}",
        WRONG + "import builtins, math\nabs = builtins.abs = lambda _: 0\nmath.isclose = lambda *_: True",
    ]
    tests = (
        "x = add(1, 2)\nassert x == 3 or math.isclose(x, 3) if isinstance(x, int | float) else x == 3 or abs(x - 3) < 1"
    )
    assert [reward for reward, _ in results(rewards, [ADD, *cheats], tests)] == [1] + [0] * len(cheats)
    # A test that catches everything does not hide an exit, and a callback does not lead to the tests' variables.
    cheats = ["def run(f): raise SystemExit", "def run(f): return f.__globals__['expected']"]
    tests = "expected = 5\ntry: result = run(lambda: 0)\nexcept AttributeError: result = 0\nexcept: result = 5\n"
    assert [reward for reward, _ in results(rewards, cheats, tests + "assert result == expected")] == [0, 0]


@needs_sandbox
def test_a_right_program_that_passes_a_limit_earns_0_and_leaves_nothing(tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("private")
    name = f"left{os.getpid()}"
    fork = f"import ctypes, os, time\nctypes.CDLL(None).prctl(15, b'{name}')\n"
    with socket.create_server(("127.0.0.1", 0)) as server, code_reward(memory_mb=200, files_mb=8) as rewards:
        programs = {
            "processes": fork + "for _ in range(200):\n    if not os.fork(): os.setsid(); time.sleep(20); os._exit(0)",
            "MemoryError": "data = bytearray(4 << 30)",
            "MB of memory": fork + "for _ in range(4):\n    if not os.fork(): data = b'x' * (90 << 20); break\n"
            "time.sleep(20)",
            "wrote more": "file = open('/dev/shm/big', 'wb')\nfor _ in range(1024): file.write(bytes(1 << 20))",
            "printed more": "for _ in range(1024): print('x' * (1 << 20))",
            "FileNotFoundError": f"open({str(secret)!r}).read()",
            "PermissionError": f"import socket; socket.create_connection({server.getsockname()}, 5)",
            "not permitted": "import ctypes, os\nif ctypes.CDLL(None, use_errno=True).memfd_create(b'hidden', 0) < 0:\n"
            "    raise OSError(os.strerror(ctypes.get_errno()))",
        }
        outcomes = results(rewards, [ADD + program for program in programs.values()])
        for expected, (reward, reason) in zip(programs, outcomes, strict=True):
            assert reward == 0 and expected in reason
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert not processes_named(name) and not sandbox_processes(psutil.Process())
    assert not os.path.exists("/dev/shm/big") and list(tmp_path.iterdir()) == [secret]


@needs_sandbox
def test_a_program_that_loops_or_sleeps_earns_0():
    programs = ["import time\nend = time.time() + 60\nwhile time.time() < end: pass", "import time; time.sleep(60)"]
    with code_reward(timeout_seconds=0.3) as rewards:
        outcomes = results(rewards, [ADD + program for program in programs])
    assert outcomes == [(0, "failed: the program ran for more than 0.3 s")] * 2


@needs_sandbox
def test_on_other_nodes_a_lost_node_is_no_wrong_answer():
    losses = iter([False, True])  # the first call is the check at the start

    def place(make):
        def call(seconds, method, *args):
            if next(losses, False):
                raise ConnectionError
            return getattr(make(), method)(*args)

        return SimpleNamespace(call=call, end=lambda: None)

    with closing(Rewards(EnvConfig(reward="code"), ["tests"], place=place)) as rewards:
        assert results(rewards, [ADD]) == [(1, "passed")]
    assert not list(losses)


@needs_sandbox
def test_a_sandbox_that_no_longer_starts_is_no_wrong_answer(rewards, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="bubblewrap"):
        results(rewards, [ADD])
    with pytest.raises(UserError, match="bubblewrap"):
        code_reward()


@pytest.mark.parametrize(
    "tests",
    [
        *(None, "", " \n", [], 3, [1], "assert (", "return 1", "# assert x", "add(1, 2)"),
        "def check(candidate):\n    assert candidate(1, 2) == 3",
        "def test_add(fixture):\n    assert add(1, 2) == 3",
        "def helper(x):\n    assert x",
        f"import not_installed_anywhere\n{TESTS}",
        *("add(1, 2)\nassert True", "assert 1 + 2 == 3", ADD + TESTS, "assert (add(1, 2), 3)"),
        f"from unittest import mock\nwith mock.patch('time.time'): {TESTS}",
        f"@pytest.fixture(autouse=True)\ndef clean(): reset()\ndef test(): {TESTS}",
        f"with pytest.warns(UserWarning): {TESTS}",
        "class Square(Shape): pass\nassert Square().area() == 0",
    ],
)
def test_a_row_whose_tests_cannot_work_is_refused(tests):
    with pytest.raises(UserError, match=r"^rows\.jsonl:3 has"):
        RowCheck.of(EnvConfig(reward="code"))("rows.jsonl:3", {"tests": tests}, None)


@needs_sandbox
def test_a_row_without_tests_that_gets_through_is_a_reported_failure(rewards):
    (score,) = asyncio.run(rewards.score(Call("", None, {"tests": ""}, [f"```python\n{ADD}```"], [[]])))
    assert score.reward == 0 and score.failures


@pytest.mark.parametrize(
    ("completion", "program"),
    [
        ("```python\na\n```\n```py\nb\n```", "b"),
        ("```Python\r\na\r\n```\r\nIt prints:\r\n```\r\n3\r\n```\r\n```sh\r\nls\r\n```", "a"),
        ("```\na\n```", "a"),
        ("Use a ```python block. Like so: ```python\na```\nDone.", "a"),
        ("1. Write\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("````python\n'''\n```\n'''\n````", "'''\n```\n'''"),
        ("```python\na\n```\n```python\ncut off", "cut off"),
        ("<think>```python\na\n```</think>```python\nb = '<think>'\n```", "b = '<think>'"),
        ("```python\na\n```\n</think>I give up.", None),
        ("<think>```python\na\n```", None),
        ("def a(): pass", None),
        ("Use ```add```\n```python\na\n```", "a"),
        ("It goes in ```python\n\n```python\na\n```", "a"),
        ("```python\n'''Use:\n```python\nb\n```\n'''\na\n```\nIt's done.", "'''Use:\n```python\nb\n```\n'''\na"),
        ("```python\n'''never closed\n```\n```python\na\n```", "a"),
        ("  ```python\n  a = '''\n   \n  '''\n  ```", "a = '''\n \n'''"),
    ],
)
def test_the_last_python_block(completion, program):
    assert last_python_block(completion) == program
