"""Telling the mathematics in an undressed text from the prose around it."""

import re
from dataclasses import dataclass

from nemo_rl.envs.math.notation import CLOSE, DECIMAL, OPEN, SCALE

_WORKING = re.compile(r" ?\((?:[^a-zA-Z()]|\\[a-z]+)*\)(?! ?[-+*/^=(\\])")
_EQUALS = re.compile(r"[({\[]|[)}\]]|=|\\approx")
_SHORT_WORDS = "am an as at be by do go he hi if in is it me mr ms my no of oh ok on or so to up us we de en er es je"
_SHORT_UNITS = "cc cm cu dm ft gb hr hz kb kg kj km kw lb mb mg mi ml mm nd oz pm pt qt rd rs sq st th yd yr"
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


@dataclass(frozen=True)
class Span:
    """An expression or a phrase, and its place in the text."""

    start: int
    end: int
    text: str


def expressions(text: str) -> list[Span]:
    """The longest runs of mathematics. Words, punctuation outside brackets, and two numbers in a row part them."""
    tokens = list(_TOKEN.finditer(text))
    runs: list[list[re.Match[str]]] = [[]]
    for first, last in _atoms(tokens):
        if first.lastgroup in ("word", "punctuation") or (first is last and first.lastgroup in ("opener", "closer")):
            # A brace that is never closed leaves its formula broken, rather than setting a part of it free.
            if first[0] == "{" and runs[-1]:
                runs[-1].append(first)
            else:
                runs.append([])
            continue
        if runs[-1] and _starts_anew(runs[-1], first):
            runs.append([])
        runs[-1] += [first, last]
    return [span for run in runs if run and (span := _trimmed(text, run[0].start(), run[-1].end()))]


def sides(expression: str) -> list[str]:
    """The parts between the signs of equality that stand outside brackets."""
    parts, start, depth = [], 0, 0
    for match in _EQUALS.finditer(expression):
        depth += (match[0] in "({[") - (match[0] in ")}]")
        if depth == 0 and match[0] in ("=", r"\approx"):
            parts.append(expression[start : match.start()].strip())
            start = match.end()
    return [*parts, expression[start:].strip()]


def has_words(text: str) -> bool:
    return any(token.lastgroup == "word" for token in _TOKEN.finditer(text))


def _atoms(tokens: list[re.Match[str]]) -> list[tuple[re.Match[str], re.Match[str]]]:
    """The first and last token of each outermost bracketed formula; and each other token, twice."""
    atoms: list[tuple[re.Match[str], re.Match[str]]] = []
    opened: list[tuple[int, int]] = []  # the opener's index in `atoms`, and the number of words before it
    words = 0
    for token in tokens:
        atoms.append((token, token))
        words += token.lastgroup == "word"
        if token.lastgroup == "opener":
            opened.append((len(atoms) - 1, words))
        elif token.lastgroup == "closer" and opened:
            index, words_before = opened.pop()
            opener = atoms[index][0]
            is_argument = opener[0] == "{" and index > 0 and atoms[index - 1][1].lastgroup in ("operator", "closer")
            if words == words_before or is_argument or opener[0].startswith(r"\begin"):
                atoms[index:] = [(opener, token)]
                words = words_before
    return atoms


def _starts_anew(run: list[re.Match[str]], token: re.Match[str]) -> bool:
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
    """The run without the signs of boxes and emphasis, nor a dash that leads on to prose. None if nothing is left."""
    run = text[start:end]
    if re.match(r" [a-zA-Z]", text[end : end + 2]):
        run = run.removesuffix(" -")
    run = run.rstrip(f" {OPEN}")
    content = run.replace(OPEN, "").replace(CLOSE, "").strip()
    if emphasised := re.fullmatch(r"([*_])(.*)\1", content):
        content = emphasised[2]
    if not re.search(r"[^\W_]", content):
        return None
    return Span(start + len(run) - len(run.lstrip(f" {CLOSE}")), start + len(run), content.strip(" |"))
