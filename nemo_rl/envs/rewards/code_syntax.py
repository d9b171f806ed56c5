"""Questions about the syntax tree of a row's tests: which names they use, and where they assert."""

import ast
import symtable
from collections.abc import Callable, Iterable

FILE_NAME = "<tests>"
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
type Function = ast.FunctionDef | ast.AsyncFunctionDef


class UnusableTests(Exception):
    """A row's tests cannot be run, or would pass whatever the program does. The message follows the row's name."""


class Imports:
    """What the names that the tests import stand for."""

    def __init__(self, tree: ast.Module) -> None:
        self._full_names = {"np": "numpy"}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                self._full_names |= {alias.asname: alias.name for alias in node.names if alias.asname}
            elif isinstance(node, ast.ImportFrom):
                self._full_names |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}

    def full_name(self, node: ast.AST) -> str:
        """Return `unittest.main` for `main` after `from unittest import main`. It is empty if the node is no name."""
        if isinstance(node, ast.Attribute):
            return f"{self.full_name(node.value)}.{node.attr}"
        return self._full_names.get(node.id, node.id) if isinstance(node, ast.Name) else ""


def global_names(tree: ast.Module) -> tuple[set[str], set[str]]:
    """Return the global names that the tests use, and those that they define. Local variables are neither."""
    module = symtable.symtable(ast.unparse(tree), FILE_NAME, "exec")
    symbols = module.get_symbols()
    scopes = module.get_children()
    while scopes:
        scope = scopes.pop()
        symbols += [symbol for symbol in scope.get_symbols() if symbol.is_global()]
        scopes += scope.get_children()
    used = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    defined = {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}
    return used, defined


def used_names(roots: Iterable[ast.AST]) -> set[str]:
    """Return the names that these nodes read, in any scope."""
    nodes = (node for root in roots for node in ast.walk(root))
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def with_definitions(roots: Iterable[ast.AST], tree: ast.Module) -> list[ast.AST]:
    """Return these nodes, and the functions and classes of the tests that they use, directly or not."""
    definitions = {node.name: node for node in tree.body if isinstance(node, DEFINITIONS)}
    reached = list(roots)
    for node in reached:  # which grows meanwhile
        reached += [definitions.pop(name) for name in used_names([node]) & definitions.keys()]
    return reached


def reaches(is_wanted: Callable[[ast.AST], bool], roots: Iterable[ast.AST], tree: ast.Module) -> bool:
    """Whether these nodes, or the functions and classes that they use, contain a node that is wanted."""
    return any(is_wanted(node) for root in with_definitions(roots, tree) for node in ast.walk(root))


def is_assertion(node: ast.AST) -> bool:
    """Whether this checks a condition, as `assert x`, `self.assertEqual` and `pytest.raises` do."""
    if isinstance(node, ast.Assert):
        return not isinstance(node.test, ast.Constant)
    return called_name(node).startswith("assert") or called_name(node) == "raises"


def always_fails(node: ast.AST) -> bool:
    """Whether this is `assert False`, a `raise`, or a call such as `self.fail()`."""
    if isinstance(node, ast.Assert):
        return isinstance(node.test, ast.Constant) and not node.test.value
    return isinstance(node, ast.Raise) or (isinstance(node, ast.Expr) and called_name(node.value) == "fail")


def can_fail(node: ast.AST) -> bool:
    """Whether this can make a test fail on purpose."""
    return is_assertion(node) or always_fails(node)


def called_name(node: ast.AST) -> str:
    """Return `b` for the calls `b()` and `a.b()`, and "" for any other node."""
    if not isinstance(node, ast.Call):
        return ""
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")
