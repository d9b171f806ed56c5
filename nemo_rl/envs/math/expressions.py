"""Separating the mathematical expressions in a normalised text from the prose around them, for the math grader."""

import re
from dataclasses import dataclass

from nemo_rl.envs.math.notation import CLOSE, DECIMAL, OPEN, SCALE

# "Working": a parenthesised calculation that explains the number before it, as in "68 (23 + 45)".
_WORKING = re.compile(r" ?\((?:[^a-zA-Z()]|\\[a-z]+)*\)(?! ?[-+*/^=(\\])")
_BRACKET_OR_EQUALS = re.compile(r"[({\[]|[)}\]]|=|\\approx")
# Two letters are read as a product of variables, unless they are one of these.
_SHORT_WORDS = "am an as at be by do go he hi if in is it me mr ms my no of oh ok on or so to up us we de en er es je"
_SHORT_UNITS = "cc cm cu dm ft gb hr hz kb kg kj km kw lb mb mg mi ml mm nd oz pm pt qt rd rs sq st th yd yr"
# The name of the group that matches is the token's kind. A `term` is a word that belongs to mathematics.
_TOKEN = re.compile(
    rf"""
      (?P<number> {DECIMAL} (?:[eE][-+]?\d+)? )
    | (?P<opener> \\begin\{{\w+\*?\}} | \\?\{{ | [(\[] )
    | (?P<closer> \\end\{{\w+\*?\}} | \\?\}} | [)\]] )
    | (?P<box> [{OPEN}{CLOSE}] )
    | (?P<term> (?:{SCALE} | (?:arc)?(?:sin|cos|tan)|log|ln|exp|sqrt|pi|mod|inf|infinity|abcd?|xyz|pqr) (?![a-zA-Z]) )
    | (?P<word>
        (?: [-/]?[a-zA-Z]{{3,}} | [^\W\d_a-zA-Z\u0370-\u03ff]+ | [a-zA-Z]+(?='[a-z]) | (?:[a-z]\.){{2}}
          | /?(?i:{"|".join(f"{_SHORT_WORDS} {_SHORT_UNITS}".split())}) (?![a-zA-Z])
          | (?<![-+*/=^\d]) (?<![-+*/=]\ ) [aAI] (?=\ (?!(?:or|and|is|because|since)\b)[a-zA-Z]{{2}})
          # A unit of one letter, unless the formula goes on.
          | (?:(?<=[\d{CLOSE}])(?<![-+]\d)(?<![-+]\ \d)[mgshlL] | (?<=[\d}}{CLOSE}]\ )[mgshlLNVWJ])
            (?![a-zA-Z\d_(]|(?:\^\d)?\ ?[-+*=\\])
        )
        (?: ['/-][a-zA-Z]+ )* (?: \ ?\^ (?:-?\d|\{{-?\d\}}) )?
      )
    | (?P<variable> [a-zA-Z\u0370-\u03ff]{{1,2}}'* )
    | (?P<operator> \\[a-zA-Z]+ | [-+*/^_=<>|!%] | (?<=\d)(?::|\ :\ )(?=\d) | (?<=\d)\.(?=\\[a-z]) )
    | (?P<punctuation> \\\\ | [^\ ] )
    """,
    re.VERBOSE,
)


type _Token = re.Match[str]


@dataclass(frozen=True)
class Span:
    """An expression or a phrase, and its place in the text."""

    start: int
    end: int
    text: str


def expressions(text: str) -> list[Span]:
    """Find the maximal runs of mathematics in a normalised text.

    A run ends at a word, at punctuation outside brackets, and between two numbers in a row.
    """
    runs: list[list[_Token]] = [[]]
    for first, last in _group_brackets(list(_TOKEN.finditer(text))):
        is_unmatched_bracket = first is last and first.lastgroup in ("opener", "closer")
        if first.lastgroup in ("word", "punctuation") or is_unmatched_bracket:
            # A brace that is never closed stays in its formula and breaks it. Otherwise a part could pass as an answer.
            if first[0] == "{" and runs[-1]:
                runs[-1].append(first)
            else:
                runs.append([])
            continue
        if runs[-1] and _starts_new_run(runs[-1], first):
            runs.append([])
        runs[-1] += [first, last]
    spans = [_trimmed(text, run[0].start(), run[-1].end()) for run in runs if run]
    return [span for span in spans if span]


def sides(expression: str) -> list[str]:
    """Split an expression at each = or ≈ outside brackets. An expression without any has one side."""
    parts = []
    start = 0
    depth = 0
    for match in _BRACKET_OR_EQUALS.finditer(expression):
        if match[0] in "({[":
            depth += 1
        elif match[0] in ")}]":
            depth -= 1
        elif depth == 0:
            parts.append(expression[start : match.start()].strip())
            start = match.end()
    return [*parts, expression[start:].strip()]


def has_words(text: str) -> bool:
    """Whether a normalised text has any prose."""
    return any(token.lastgroup == "word" for token in _TOKEN.finditer(text))


def _group_brackets(tokens: list[_Token]) -> list[tuple[_Token, _Token]]:
    """Group the tokens, and return each group's first and last token.

    Each outermost bracketed formula is one group, and any other token is a group by itself.
    Brackets with words inside are prose and form no group, unless they are a LaTeX argument or environment.
    """
    groups: list[tuple[_Token, _Token]] = []
    open_brackets: list[tuple[int, int]] = []  # each one's index in `groups`, and the number of words before it
    word_count = 0
    for token in tokens:
        groups.append((token, token))
        if token.lastgroup == "word":
            word_count += 1
        elif token.lastgroup == "opener":
            open_brackets.append((len(groups) - 1, word_count))
        elif token.lastgroup == "closer" and open_brackets:
            index, words_before = open_brackets.pop()
            opener = groups[index][0]
            is_argument = opener[0] == "{" and index > 0 and groups[index - 1][1].lastgroup in ("operator", "closer")
            if word_count == words_before or is_argument or opener[0].startswith(r"\begin"):
                groups[index:] = [(opener, token)]
                word_count = words_before
    return groups


def _starts_new_run(run: list[_Token], token: _Token) -> bool:
    """Whether `token` begins another expression, although no prose separates it from `run`.

    `run` has the first and last token of each group of `_group_brackets`. So `run[-3]` ends its last group but one.
    """
    previous = run[-1]
    if token[0] == OPEN:
        return previous.lastgroup != "operator" and previous[0] != OPEN
    if previous[0] == CLOSE:
        return token.lastgroup == "number" or (token[0] == "(" and token.start() > previous.end())
    if len(run) > 2 and run[-3][0].startswith(("_", "^")):  # as in \log_2 8
        return False
    if token.lastgroup == "number":  # but 3 1/2 is one number
        return previous.lastgroup == "number" and not re.match(r" \d+/\d", token.string[previous.end() :])
    return (  # as in 68 (23 + 45)
        (previous.lastgroup == "number" or previous[0] in "}%")
        and token.start() > previous.end()
        and _WORKING.match(token.string, previous.end()) is not None
    )


def _trimmed(text: str, start: int, end: int) -> Span | None:
    """Return a run's span, without box signs, emphasis, or a dash that leads on to prose. None if nothing is left."""
    run = text[start:end]
    if re.match(r" [a-zA-Z]", text[end : end + 2]):
        run = run.removesuffix(" -")
    run = run.rstrip(f" {OPEN}")
    content = run.replace(OPEN, "").replace(CLOSE, "").strip()
    emphasised = re.fullmatch(r"([*_])(.*)\1", content)
    if emphasised:
        content = emphasised[2]
    if not re.search(r"[^\W_]", content):
        return None
    skipped = len(run) - len(run.lstrip(f" {CLOSE}"))
    return Span(start + skipped, start + len(run), content.strip(" |"))
