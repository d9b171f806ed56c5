"""The text of the report."""

import re
from collections import Counter
from collections.abc import Sequence

from report_parts.privacy import anonymous
from report_parts.runner import Outcome
from report_parts.section import table_row

MOST_WARNINGS = 30
# Of a long output, the report keeps this many lines from the start, and this many from the end.
FIRST_LINES = 30
LAST_LINES = 90
LONGEST_LINE = 600

# Our own warnings, Python's and those of `logging` have the word. torch's start with a W and the date.
_WARNING = re.compile(r"(?i:warning\b)|\bWARN\b|^(?:\[rank\d+\]:\s*)?\[?W\d{3,4} |^\[transformers\]")
# What faulthandler writes just before a part's deadline. The group has the stack of each thread.
_STACK_AT_DEADLINE = re.compile(r"Timeout \([\d:.]+\)!\n((?:Thread 0x.*\n|  .*\n|\n)*)")
_TABLE_WITHOUT_ROWS = re.compile(r"\n\n\|.*\n(?:\| --- )+\|(?=\n\n|\Z)")


def render(outcomes: Sequence[Outcome], on_gpu: bool) -> str:
    """The whole report: a table with a line for each part, and then the section of each part that has run."""
    lines = ["# nemo_rl GPU report", ""]
    if not on_gpu:
        lines += ["**This report was made on a CPU, with tiny shapes. It says nothing about a GPU.**", ""]
    lines += [verdict(outcomes), ""]
    lines += [table_row("Part", "Result", "Seconds", "Summary"), table_row(*["---"] * 4)]
    for outcome in outcomes:
        lines.append(table_row(outcome.part.title, result(outcome), f"{outcome.seconds:.0f}", summary(outcome)))
    for outcome in outcomes:
        lines += _section(outcome)
    return "\n".join(lines) + "\n"


def verdict(outcomes: Sequence[Outcome]) -> str:
    """How many parts ended in which way, and how to run those that have not finished."""
    counts = Counter(outcome.status for outcome in outcomes)
    seconds = sum(outcome.seconds for outcome in outcomes)
    text = f"After {seconds:.0f} seconds: {', '.join(f'{count} {status}' for status, count in counts.items())}."
    if counts["out of time"]:
        text += " To finish every part, give the command more time with `--minutes`."
    return text


def result(outcome: Outcome) -> str:
    warnings, _ = _split_output(outcome.output)
    if not warnings:
        return outcome.status
    return f"{outcome.status}, with {len(warnings)} warning{'s' if len(warnings) > 1 else ''}"


def summary(outcome: Outcome) -> str:
    findings = outcome.findings
    if outcome.status == "out of time" and not findings.summary:
        return "It was stopped before it had a result." if outcome.seconds else "No time was left to start it."
    return _shortened(anonymous(findings.faults[0] if findings.faults else findings.why_skipped or findings.summary))


def _section(outcome: Outcome) -> list[str]:
    findings = outcome.findings
    text = "".join(f"\n{line}" for line in findings.lines)
    lines = _TABLE_WITHOUT_ROWS.sub("", text).split("\n")[1:]
    for fault in findings.faults:
        lines += ["", f"**Failed:** {fault}"]
    lines = [anonymous(line) for line in lines]

    output = anonymous(outcome.output)
    warnings, other_lines = _split_output(_STACK_AT_DEADLINE.sub("", output))
    if warnings:
        lines += _code_block("Warnings:", _without_middle(warnings, MOST_WARNINGS // 2, MOST_WARNINGS // 2))
    if other_lines:
        lines += _code_block("Output:", _without_middle(other_lines, FIRST_LINES, LAST_LINES))
    stack = _STACK_AT_DEADLINE.search(output)
    if stack and not findings.is_final:  # a part may yet finish in its last second
        caption = "The part was stopped at a time limit. This is not a crash, but where the part was at the time:"
        lines += _code_block(caption, _without_middle(stack[1].splitlines(), FIRST_LINES, LAST_LINES))
    return ["", f"## {outcome.part.title}", *lines] if lines else []


def _split_output(output: str) -> tuple[list[str], list[str]]:
    """A part's distinct warnings, and the other lines that it has printed."""
    lines = [line for line in output.splitlines() if line.strip()]
    # An indented line is source code, which a traceback or a warning quotes.
    warnings = dict.fromkeys(line for line in lines if _WARNING.search(line) and not line[0].isspace())
    return list(warnings), [line for line in lines if line not in warnings]


def _without_middle(lines: list[str], first: int, last: int) -> list[str]:
    if len(lines) <= first + last:
        return lines
    return [*lines[:first], f"[{len(lines) - first - last} lines are left out]", *lines[-last:]]


def _shortened(line: str) -> str:
    """Call this after `anonymous`, which would not recognise half of a secret."""
    return line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]} [...]"


def _code_block(caption: str, lines: list[str]) -> list[str]:
    return ["", caption, "", "```text", *(_shortened(line).replace("```", "'''") for line in lines), "```"]
