"""How far a chat template counts messages, read from its code."""

from functools import cache

from jinja2 import nodes
from transformers.utils.chat_template_utils import _compile_jinja_template


@cache
def largest_count(source: str) -> int:
    """The largest number that the template compares with a position or a count, or uses as an index of messages.

    It is 30 for `loop.revindex < 30`. Other numbers, such as a budget for reasoning, do not count.
    """
    tree = _compile_jinja_template(source).environment.parse(source)
    assignments = list(tree.find_all(nodes.Assign))
    # A namespace that a loop assigns to may be a counter.
    counting = {"messages", "loop"} | {
        ref.name for loop in tree.find_all(nodes.For) for ref in loop.find_all(nodes.NSRef)
    }
    for _ in assignments:  # so many rounds follow any chain of assignments
        derived = {name for each in assignments if _names(each.node) & counting for name in _names(each.target)}
        if derived <= counting:
            break
        counting |= derived
    uses = [use for use in tree.find_all((nodes.Compare, nodes.Getitem, nodes.Test)) if _names(use) & counting]
    used = {name for use in uses for name in _names(use)}
    definitions = [each for each in assignments if _names(each.target) & used]
    constants = (constant.value for node in (*uses, *definitions) for constant in node.find_all(nodes.Const))
    return max((value for value in constants if isinstance(value, int)), default=0)


def _names(node: nodes.Node) -> set[str]:
    return {part.name for part in (node, *node.find_all(nodes.Node)) if isinstance(part, nodes.Name | nodes.NSRef)}
