"""Changing a row's tests where, as written, a wrong program would pass them or a right one would fail.

Tests that cannot be repaired are refused.
"""

import ast
from typing import NoReturn

from nemo_rl.envs.rewards.code_syntax import (
    FUNCTIONS,
    Imports,
    UnusableTests,
    always_fails,
    called_name,
    can_fail,
    is_assertion,
    reaches,
    used_names,
)
from nemo_rl.envs.sandbox.inside.shared_state import REPLACEABLE
from nemo_rl.envs.sandbox.inside.tester import RUNNER

_TEST_RUNNERS = ("unittest.main", "pytest.main")
_SEEDING_FUNCTIONS = ("random.seed", "numpy.random.seed", "torch.manual_seed")
_PATCHABLE = (*REPLACEABLE, "sys.stdout", "sys.argv", "os.environ")
_CATCH_ASSERTIONS = {"AssertionError", "Exception", "BaseException"}
# These look for something in the process that calls them, where the program is not.
_NEED_ONE_PROCESS = ("pytest.warns", "inspect.getsource", ".assertWarns", ".assertWarnsRegex", ".assertLogs")


def repair(tree: ast.Module) -> None:
    """Change the tests in place. Raises `UnusableTests`."""
    ast.fix_missing_locations(_Repairs(tree).visit(tree))


def refuse_for_separate_process(what: str) -> NoReturn:
    raise UnusableTests(
        f"has tests that {what}. That cannot work, because the program runs in another process. Test what the program "
        "returns, raises or prints"
    )


class _Repairs(ast.NodeTransformer):
    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree
        self._imports = Imports(tree)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = self._imports.full_name(node.func)
        if name in _TEST_RUNNERS:  # the tester runs the tests itself
            return ast.Constant(None)
        if name.endswith(_NEED_ONE_PROCESS):
            refuse_for_separate_process(f"use {name}")
        if name.endswith("mock.patch") and node.args and isinstance(node.args[0], ast.Constant):
            target = node.args[0].value
            if target not in _PATCHABLE:
                refuse_for_separate_process(f"patch {target!r}")
        is_autouse = name == "pytest.fixture" and any(keyword.arg == "autouse" for keyword in node.keywords)
        if is_autouse or called_name(node) == "usefixtures":
            raise UnusableTests("has tests with a fixture of pytest, which is not supported. Use setup_function")
        if name in _SEEDING_FUNCTIONS:
            node.func = ast.Attribute(ast.Name(RUNNER, ast.Load()), "seed", ast.Load())
            node.args.insert(0, ast.Constant(name))
        return self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        match node.test:
            case ast.Tuple([condition, ast.Constant(str()) | ast.JoinedStr() as message]):  # assert(a == b, "text")
                node.test, node.msg = condition, message
            case ast.Tuple([_, *_]) | ast.GeneratorExp():
                raise UnusableTests(f"has the test `{ast.unparse(node):.80}`, which is always true. Correct it")
        return self.generic_visit(node)

    def visit_Try(self, node: ast.Try) -> ast.AST:
        """Keep a handler from hiding that a test has failed."""
        self.generic_visit(node)
        hiding = [handler for handler in node.handlers if self._hides_failures(handler)]
        expects_an_error = any(map(always_fails, node.orelse))
        if not hiding or expects_an_error:
            return node
        last = node.body[-1]
        raises_another_error = isinstance(last, ast.Raise) and "AssertionError" not in used_names([last])
        if len(node.body) > 1 and always_fails(last) and not raises_another_error:
            # As in `try: f(-1); assert False`. The handler is meant for the program's error, and stays.
            node.orelse.insert(0, node.body.pop())
        elif reaches(is_assertion, node.body, self._tree):
            for handler in hiding:
                handler.body = [ast.Raise()]
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        """Rename a test method that a later one of the same name would replace."""
        later_names = set()
        for method in reversed(node.body):
            if isinstance(method, FUNCTIONS) and method.name.startswith("test"):
                if method.name in later_names:
                    method.name += f"_line_{method.lineno}"
                later_names.add(method.name)
        return self.generic_visit(node)

    def _hides_failures(self, handler: ast.ExceptHandler) -> bool:
        catches_assertions = handler.type is None or bool(used_names([handler.type]) & _CATCH_ASSERTIONS)
        return catches_assertions and not reaches(can_fail, handler.body, self._tree)
