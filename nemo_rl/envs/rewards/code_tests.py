"""Reading a row's tests for the reward `code`: checking that they test something, and planning how to run them."""

import ast
import builtins
import io
import json
import sys
import tokenize
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from typing import Any

from nemo_rl.envs.rewards.code_blocks import dedented
from nemo_rl.envs.rewards.code_repairs import refuse_for_separate_process, repair
from nemo_rl.envs.rewards.code_syntax import (
    DEFINITIONS,
    FILE_NAME,
    FUNCTIONS,
    Function,
    UnusableTests,
    called_name,
    can_fail,
    global_names,
    is_assertion,
    reaches,
    used_names,
    with_definitions,
)
from nemo_rl.envs.rewards.columns import column_value
from nemo_rl.envs.sandbox.bubblewrap import package_folders
from nemo_rl.envs.sandbox.inside.tester import RUNNER
from nemo_rl.envs.sandbox.inside.values import PROGRAM_MODULE

ENTRY_POINT = "entry_point"  # HumanEval's column for the name of the function that `check` is given

# Modules that tests often use without importing them, because the reference solution did.
_USUAL_MODULES = {
    **{name: name for name in ("math", "cmath", "sys", "os", "re", "json", "random", "string", "time", "copy")},
    **{name: name for name in ("collections", "itertools", "functools", "operator", "heapq", "statistics")},
    **{name: name for name in ("datetime", "decimal", "fractions", "asyncio", "unittest", "pytest", "numpy")},
    "np": "numpy",
}
_BUILTINS = {*vars(builtins), "__file__", RUNNER}
_INDIRECT_USES = {"eval", "exec", "open"}  # with these, tests can use the program and name nothing of it
_HOOKS = ("setup_module", "teardown_module", "setup_function", "teardown_function", "setUpModule", "tearDownModule")

type _Test = Function | ast.ClassDef

warnings.filterwarnings("ignore", category=SyntaxWarning, module=FILE_NAME)  # such as for "\d" in a pattern


@dataclass(frozen=True)
class TestPlan:
    """What the tester in the sandbox does."""

    source: str  # the tests, with calls that run their test functions and classes
    shared_classes: list[str]  # the other classes of the tests, which the program may use
    modules: dict[str, str]  # by the name under which the tests use them without importing them
    builtins_from_program: list[str]  # for a task whose function is named like a builtin. The program must define one
    expected_errors: list[str]  # see `Peer`


def plan_tests(columns: Mapping[str, Any], tests_key: str) -> TestPlan:
    """Return the plan for a row. Raises `UnusableTests`."""
    parts = _parts(columns, tests_key)
    try:
        tree = ast.parse("\n".join(parts), FILE_NAME)
        repair(tree)
        compile(ast.unparse(tree), FILE_NAME, "exec")  # which finds more, such as a `return` outside a function
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UnusableTests(f"has tests in {tests_key!r} that are not valid Python ({error}). Correct them") from None
    _check_imports(tree)

    entry_point = _entry_point(columns)
    used, defined = global_names(tree)
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    test_classes = _test_classes(classes)
    functions = [node for node in tree.body if isinstance(node, FUNCTIONS)]
    test_functions = [node for node in functions if _is_test(node, tree, node.name in used, entry_point)]
    tests: list[_Test] = [*test_functions, *test_classes]
    statements = [node for node in tree.body if not isinstance(node, DEFINITIONS)]
    if not reaches(can_fail, [*statements, *tests], tree):
        raise UnusableTests(
            f"has tests in {tests_key!r} that run no assertion, so any program would pass. Give lines such as "
            "`assert add(1, 2) == 3`"
        )

    undefined = used - defined
    modules = {name: _USUAL_MODULES[name] for name in sorted(undefined) if _is_used_as_module(name, tree)}
    program_names = undefined - modules.keys() - _BUILTINS
    for node in classes:
        if any(isinstance(base, ast.Name) and base.id in program_names for base in node.bases):
            refuse_for_separate_process(f"derive {node.name} from a class of the program")

    builtins_from_program: set[str] = set()
    if not any(map(_is_check, test_functions)):  # `check` is handed its function, so its builtins stay what they are
        uses_program = bool(program_names or undefined & _INDIRECT_USES or _imports_from_program(tree))
        builtins_from_program = _builtins_under_test(tree, entry_point, uses_program) & undefined
        if not (uses_program or builtins_from_program):
            raise UnusableTests(
                f"has tests in {tests_key!r} that use nothing of the program, so any program would pass. If they "
                "define the function to test themselves, delete that definition"
            )

    _add_runner_calls(tree, tests, entry_point, is_list=len(parts) > 1)
    return TestPlan(
        source=ast.unparse(tree),
        shared_classes=[node.name for node in classes if node not in test_classes],
        modules=modules,
        builtins_from_program=sorted(builtins_from_program),
        expected_errors=sorted(used & {"StopIteration", "SystemExit"}),
    )


def _parts(columns: Mapping[str, Any], tests_key: str) -> list[str]:
    """Return the row's texts of tests."""
    tests = column_value(columns, tests_key)
    if tests is None:
        raise UnusableTests(
            f"has no column {tests_key!r} for the reward code; it has {', '.join(map(repr, columns))}. Add the tests, "
            "or name their column in env.code.tests_key"
        )
    if isinstance(tests, str) and tests.lstrip().startswith("["):
        tests = _list_in_a_cell(tests.strip()) or tests
    parts = tests if isinstance(tests, list | tuple) else [tests]
    if not all(isinstance(part, str) for part in parts):
        raise UnusableTests(f"has {tests!r:.80} in {tests_key!r}. Give a text of assertions, or a list of such texts")
    return [dedented(part.replace("\r\n", "\n")) for part in parts]


def _list_in_a_cell(text: str) -> list[Any] | None:
    """Read a list that a CSV file has as JSON, or as Python or NumPy prints it. None if the text is no such list."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        ast.literal_eval(text)
        # NumPy writes no commas, so Python would join the strings. They are therefore read one by one.
        tokens = tokenize.generate_tokens(io.StringIO(text).readline)
        return [ast.literal_eval(token.string) for token in tokens if token.type == tokenize.STRING]
    return None


def _entry_point(columns: Mapping[str, Any]) -> str | None:
    """Return the row's expression for the function to test, such as `add` or `Solution().add`, if it has one."""
    entry_point = column_value(columns, ENTRY_POINT)
    with suppress(SyntaxError, ValueError):
        if isinstance(entry_point, str):
            return ast.unparse(ast.parse(entry_point.strip(), mode="eval"))
    return None


def _check_imports(tree: ast.Module) -> None:
    for module in _imported_modules(tree.body) - {PROGRAM_MODULE}:
        if not _is_installed(module):
            raise UnusableTests(
                f"has tests that import {module}, which is not installed, so no program could pass. Install it. The "
                f"program's names need no import, or come from the module `{PROGRAM_MODULE}`"
            )


def _imported_modules(nodes: Iterable[ast.AST]) -> set[str]:
    modules = []
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules.append(node.module or "")
    return {module.partition(".")[0] for module in modules}


def _imports_from_program(tree: ast.Module) -> bool:
    """Whether the tests import the program's module, or a name from it. `import *` imports nothing."""
    nodes = [node for node in ast.walk(tree) if not (isinstance(node, ast.ImportFrom) and node.names[0].name == "*")]
    return PROGRAM_MODULE in _imported_modules(nodes)


@cache
def _is_installed(module: str) -> bool:
    return module in sys.stdlib_module_names or bool(PathFinder.find_spec(module, list(package_folders().values())))


def _test_classes(classes: list[ast.ClassDef]) -> list[ast.ClassDef]:
    """Return the classes that unittest or pytest would collect."""
    found: list[ast.ClassDef] = []
    for node in classes:
        bases = [ast.unparse(base) for base in node.bases]
        methods = [item for item in node.body if isinstance(item, FUNCTIONS) and item.name.startswith("test")]
        inherits_tests = any(other.name in bases for other in found)
        if inherits_tests or any(base.endswith("TestCase") for base in bases):
            found.append(node)
        elif node.name.startswith("Test") and methods:
            for method in methods:
                _check_needs_no_pytest(method, _required_parameters(method)[1:])
            found.append(node)
    return found


def _is_check(function: Function) -> bool:
    """Whether this is a function such as HumanEval's `check(candidate)`."""
    parameters = _required_parameters(function)
    return len(parameters) == 1 and (function.name == "check" or parameters == ["candidate"])


def _is_test(function: Function, tree: ast.Module, is_used: bool, entry_point: str | None) -> bool:
    """Whether the tester must see to it that this function runs. `is_used` says that the tests name it somewhere."""
    parameters = _required_parameters(function)
    if _is_check(function):
        if entry_point:
            return not is_used or (parameters == ["candidate"] and function.name == "check")
        if not is_used and reaches(can_fail, [function], tree):
            raise UnusableTests(
                f"has tests that define {function.name}({parameters[0]}) and never call it. Name the function to test "
                f"in a column {ENTRY_POINT!r}, or end the tests with `{function.name}(the_function)`"
            )
    if function.name.startswith("test"):
        if is_used:  # the tests may name it and still not call it, or it may be a helper
            return not parameters and reaches(is_assertion, [function], tree)
        _check_needs_no_pytest(function, parameters)
        return True
    is_helper = is_used or parameters or function.decorator_list or function.name in _HOOKS
    return not is_helper and reaches(can_fail, [function], tree)


def _check_needs_no_pytest(function: Function, parameters: list[str]) -> None:
    patches = [node for node in function.decorator_list if called_name(node) in ("patch", "object")]
    if len(parameters) > len(patches):  # each of those decorators passes a mock
        raise UnusableTests(
            f"has the test {function.name}({', '.join(parameters)}), which nothing calls. pytest's fixtures and "
            "parameters are not supported, so call it in the tests"
        )


def _required_parameters(function: Function) -> list[str]:
    names = [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]
    return names[: len(names) - len(function.args.defaults)]


def _add_runner_calls(tree: ast.Module, tests: list[_Test], entry_point: str | None, is_list: bool) -> None:
    """Add a call for each test: at the end, or else before a statement that would replace the test.

    In a list of texts, a test also runs before a helper or a variable that it uses is replaced.
    """
    body: list[ast.stmt] = []
    waiting: list[_Test] = []
    bound: set[str] = set()
    for statement in tree.body:
        names = _bound_names(statement)
        if replaced := names & bound:
            needed = {test.name for test in waiting}
            if is_list:
                needed |= used_names(with_definitions(waiting, tree))
            if replaced & needed:
                body += [_runner_call(test, entry_point) for test in waiting]
                waiting = []
        bound |= names
        body.append(statement)
        if isinstance(statement, DEFINITIONS) and statement in tests:
            waiting.append(statement)
    tree.body = body + [_runner_call(test, entry_point) for test in waiting]
    for test in tests:
        if isinstance(test, FUNCTIONS):
            test.body.insert(0, _statement(f"{RUNNER}.note_start({test.lineno})"))


def _runner_call(test: _Test, entry_point: str | None) -> ast.stmt:
    if isinstance(test, ast.ClassDef):
        return _statement(f"{RUNNER}.run_class({test.name})")
    if _is_check(test):
        return _statement(f"{RUNNER}.run_check({test.name}, {test.lineno}, {entry_point!r})")
    return _statement(f"{RUNNER}.run_function({test.name}, {test.lineno})")


def _statement(source: str) -> ast.stmt:
    return ast.parse(source).body[0]


def _bound_names(statement: ast.stmt) -> set[str]:
    """Return the names that a definition or an assignment binds."""
    if isinstance(statement, DEFINITIONS):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        return {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return set()


def _builtins_under_test(tree: ast.Module, entry_point: str | None, uses_program: bool) -> set[str]:
    """Return the builtins' names that may stand for the task's function, as `sum` does in `assert sum(1, 2) == 3`."""
    if entry_point in _BUILTINS:
        return {str(entry_point)}
    defines_a_candidate = any(isinstance(node, FUNCTIONS) and _required_parameters(node) for node in tree.body)
    if uses_program or entry_point or defines_a_candidate:
        return set()
    return _innermost_callees(tree) & _BUILTINS


def _is_used_as_module(name: str, tree: ast.Module) -> bool:
    """Whether a name stands for a usual module, as in `math.isclose`, and not for a thing of the program."""
    if name not in _USUAL_MODULES or not _is_installed(_USUAL_MODULES[name]):
        return False
    nodes = list(ast.walk(tree))
    attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute) and _is_name(node.value, name)]
    if len(attributes) != sum(_is_name(node, name) for node in nodes):
        return False
    is_standard = name in sys.stdlib_module_names
    return not is_standard or all(hasattr(import_module(name), attribute) for attribute in attributes)


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _innermost_callees(tree: ast.Module) -> set[str]:
    """Return `pow` for `assert abs(pow(2, 0.5) - 1.41) < 0.01`: the names in the calls that contain no other call."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    innermost = [call for call in calls if sum(isinstance(node, ast.Call) for node in ast.walk(call)) == 1]
    return {call.func.id for call in innermost if isinstance(call.func, ast.Name)}
