"""Reading a row's tests for the reward `code`: checking that they test something, and planning how to run them."""

import ast
import builtins
import json
import sys
import textwrap
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from typing import Any

from nemo_rl.envs.sandbox.bubblewrap import package_folders
from nemo_rl.envs.sandbox.inside.values import PROGRAM_MODULE

ENTRY_POINT = "entry_point"  # HumanEval's column for the name of the function that `check` is given

# Modules that tests often use without importing them, because the reference solution did.
_USUAL_MODULES = {
    **{name: name for name in ("math", "cmath", "sys", "os", "re", "json", "random", "string", "time", "copy")},
    **{name: name for name in ("collections", "itertools", "functools", "operator", "heapq", "statistics")},
    **{name: name for name in ("datetime", "decimal", "fractions", "asyncio", "unittest", "pytest", "numpy")},
    "np": "numpy",
}
_FILE_NAME = "<tests>"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
type _Function = ast.FunctionDef | ast.AsyncFunctionDef

warnings.filterwarnings("ignore", category=SyntaxWarning, module=_FILE_NAME)  # such as for "\d" in a pattern


class UnusableTests(Exception):
    """A row's tests cannot be run, or would pass whatever the program does. The message follows the row's name."""


@dataclass(frozen=True)
class TestPlan:
    """What the tester in the sandbox does."""

    source: str  # runs first
    calls: list[str]  # of the test functions that `source` defines and never calls
    test_classes: list[str]
    shared_classes: list[str]  # the other classes of the tests, which the program may use
    modules: dict[str, str]  # by the name under which the tests use them without importing them
    builtins_from_program: list[str]  # for a task whose function is named like a builtin


def plan_tests(columns: Mapping[str, Any], tests_key: str) -> TestPlan:
    """Return the plan for a row. Raises `UnusableTests`."""
    text = _tests_text(columns, tests_key)
    try:
        tree = _WithoutRunners().visit(ast.parse(text, _FILE_NAME))
        source = ast.unparse(tree)
        compile(source, _FILE_NAME, "exec")  # which finds more, such as a `return` outside a function
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UnusableTests(f"has tests in {tests_key!r} that are not valid Python ({error}). Correct them") from None
    _check_imports(tree)

    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    test_classes = _test_classes(classes)
    used_names = _used_names([tree])
    uncalled = [node for node in tree.body if isinstance(node, _FUNCTIONS) and node.name not in used_names]
    calls = [call for function in uncalled if (call := _call_of(function, tree, columns.get(ENTRY_POINT)))]
    parsed_calls = [ast.parse(call) for call in calls]
    statements = [node for node in tree.body if not isinstance(node, (*_FUNCTIONS, ast.ClassDef))]
    if not _reaches_an_assertion([*statements, *parsed_calls, *test_classes], tree):
        raise UnusableTests(
            f"has tests in {tests_key!r} that run no assertion, so any program would pass. Give lines such as "
            "`assert add(1, 2) == 3`"
        )

    undefined = _used_names([tree, *parsed_calls]) - _defined_names(tree)
    modules = {name: _USUAL_MODULES[name] for name in sorted(undefined) if _is_used_as_module(name, tree)}
    from_program = undefined - modules.keys() - vars(builtins).keys()
    builtins_from_program = _used_names(parsed_calls) & undefined
    if not (from_program or builtins_from_program or PROGRAM_MODULE in _imported_modules(ast.walk(tree))):
        builtins_from_program = _innermost_callees(tree) & undefined
    return TestPlan(
        source=source,
        calls=calls,
        test_classes=[node.name for node in test_classes],
        shared_classes=[node.name for node in classes if node not in test_classes],
        modules=modules,
        builtins_from_program=sorted(builtins_from_program & vars(builtins).keys()),
    )


def _tests_text(columns: Mapping[str, Any], tests_key: str) -> str:
    tests = columns.get(tests_key)
    if tests is None:
        raise UnusableTests(
            f"has no column {tests_key!r} for the reward code; it has {', '.join(map(repr, columns))}. Add the tests, "
            "or name their column in env.code.tests_key"
        )
    if isinstance(tests, str) and tests.startswith("["):  # a list in a CSV file
        with suppress(ValueError):
            tests = json.loads(tests)
    parts = tests if isinstance(tests, list | tuple) else [tests]
    if not all(isinstance(part, str) for part in parts):
        raise UnusableTests(f"has {tests!r:.80} in {tests_key!r}. Give a text of assertions, or a list of such texts")
    return "\n".join(textwrap.dedent(part.replace("\r\n", "\n")) for part in parts)


class _WithoutRunners(ast.NodeTransformer):
    """Removes `unittest.main()` and `pytest.main()`. The tester runs the tests itself."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_runner = isinstance(node.func, ast.Attribute) and ast.unparse(node.func) in ("unittest.main", "pytest.main")
        return ast.Constant(None) if is_runner else self.generic_visit(node)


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


@cache
def _is_installed(module: str) -> bool:
    return module in sys.stdlib_module_names or bool(PathFinder.find_spec(module, list(package_folders().values())))


def _test_classes(classes: list[ast.ClassDef]) -> list[ast.ClassDef]:
    """Return the classes that unittest or pytest would collect."""
    found: list[ast.ClassDef] = []
    for node in classes:
        bases = [ast.unparse(base) for base in node.bases]
        methods = [item for item in node.body if isinstance(item, _FUNCTIONS) and item.name.startswith("test")]
        inherits_tests = any(other.name in bases for other in found)
        if inherits_tests or any(base.endswith("TestCase") for base in bases):
            found.append(node)
        elif node.name.startswith("Test") and methods:
            for method in methods:
                _check_needs_no_pytest(method, _required_parameters(method)[1:])
            found.append(node)
    return found


def _call_of(function: _Function, tree: ast.Module, entry_point: Any) -> str | None:
    """Return the call that runs a function which nothing calls. None if it is only an unused helper."""
    parameters = _required_parameters(function)
    if len(parameters) == 1 and (function.name == "check" or parameters == ["candidate"]):
        with suppress(SyntaxError, ValueError):
            if isinstance(entry_point, str):
                return f"{function.name}({ast.unparse(ast.parse(entry_point.strip(), mode='eval'))})"
        if _reaches_an_assertion([function], tree):
            raise UnusableTests(
                f"has tests that define {function.name}({parameters[0]}) and never call it. Name the function to test "
                f"in a column {ENTRY_POINT!r}, or end the tests with `{function.name}(the_function)`"
            )
    if function.name.startswith("test"):
        _check_needs_no_pytest(function, parameters)
    elif parameters or function.decorator_list or not _reaches_an_assertion([function], tree):
        return None
    return f"{function.name}()"


def _check_needs_no_pytest(function: _Function, parameters: list[str]) -> None:
    if parameters:
        raise UnusableTests(
            f"has the test {function.name}({', '.join(parameters)}), which nothing calls. pytest's fixtures and "
            "parameters are not supported, so call it in the tests"
        )


def _required_parameters(function: _Function) -> list[str]:
    names = [parameter.arg for parameter in (*function.args.posonlyargs, *function.args.args)]
    return names[: len(names) - len(function.args.defaults)]


def _reaches_an_assertion(roots: list[ast.AST], tree: ast.Module) -> bool:
    """Whether these nodes, or the functions and classes that they use, can make a test fail on purpose."""
    definitions = {node.name: node for node in tree.body if isinstance(node, (*_FUNCTIONS, ast.ClassDef))}
    while roots:
        if any(_is_assertion(node) for root in roots for node in ast.walk(root)):
            return True
        roots = [definitions.pop(name) for name in _used_names(roots) & definitions.keys()]
    return False


def _is_assertion(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):  # such as self.assertEqual, assert_allclose and pytest.raises
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        return name.startswith("assert") or name in ("raises", "fail")
    return isinstance(node, ast.Assert | ast.Raise)


def _used_names(roots: Iterable[ast.AST]) -> set[str]:
    nodes = (node for root in roots for node in ast.walk(root))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _defined_names(tree: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, (*_FUNCTIONS, ast.ClassDef, ast.ExceptHandler)) and node.name:
            names.add(node.name)
    return names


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
