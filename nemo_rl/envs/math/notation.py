"""The math grader's first stage: normalising the many ways to typeset an answer, and parsing plain numbers exactly."""

import re
import unicodedata
from fractions import Fraction

# In normalised text, these two signs replace \boxed{...} and <answer>...</answer>. Both forms are called a "box".
OPEN = "⟦"
CLOSE = "⟧"
# Scale words, and the factor by which each multiplies the number before it.
SCALES = {
    "dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7,
    "billion": 10**9, "trillion": 10**12,
}  # fmt: skip
# Patterns for a scale word, and for an unsigned number such as "1,200.5", "1 200" or ".5".
SCALE = rf"(?i:{'|'.join(SCALES)})"
DECIMAL = r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?:\ \d{3})+)(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"

# A brace, with the box or font command that it may belong to. Escaped braces match too, so that they can be skipped.
_BRACE = re.compile(
    r"""
      (?P<box> \\(?:boxed|fbox|framebox) \s*\{ )
    | (?P<font> \\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|mbox|emph|bm|boldsymbol|underline) \s*\{ )
    | \\[\\{}] | [{}]
    """,
    re.VERBOSE,
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_SYMBOLS = str.maketrans({
    "\u2212": "-", "\u2013": "-", "—": " - ", "\u2019": "'", "\u00d7": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ",
    "÷": r"\div ", "±": r"\pm ", "∓": r"\mp ", "≠": r"\neq ", "≤": r"\leq ", "≥": r"\geq ", "≈": r"\approx ",
    "√": r"\sqrt ", "∛": r"\sqrt[3] ", "π": r"\pi ", "∞": r"\infty ", "\u222a": r"\cup ", "¬": r"\neg ",
    "\u066b": ".", "\u066c": ",", "℃": "°C", "℉": "°F", "‰": " thousandths", OPEN: "", CLOSE: "",
})  # fmt: skip
_ITEM_LABEL = r"(?<!\S)(?:\(?(?:[a-hA-H]|[iv]{1,3})[.)]|(?i:option|choice|candidate) \w[.:)]) "  # "a) ", "Option B: "
_DEGREES = r"(?:\^ ?\\circ|\^ ?\{ ?\\circ ?\}|°|\\degree)"
# The full-width forms of ASCII, and the digits of other scripts. A full-width comma in prose stays punctuation.
_WIDE = re.compile(r"[\uff01-\uff0b\uff0d-\uff5e]|(?<=[\uff10-\uff19])\uff0c(?=[\uff10-\uff19])|(?![0-9])\d")
# Patterns and their replacements, which `normalize_latex` applies in this order.
_REWRITES = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in (
        (r"<<[^<>\n]*>>", ""),  # GSM8K's calculator notes
        (r"^ ?[-*•] (?=\S)", ""),  # bullets
        (r"\*\*([^*\n]+)\*\Z", r"\1"),  # bold type, cut off
        (r"~~([^~\n]*)~~", r" not \1"),  # struck-out text is denied
        (r"(?<=\d) ?\.\.\.? ?(?=\d)", " to "),  # the range "3..5"
        # Relations and arrows
        (r"!=|=/=|\\not ?=", r"\\neq "),
        (r"=>|->|[→⇒∴]|\\(?:[Rr]ightarrow|Longrightarrow|implies|therefore)\b", " so "),
        (r"<=", r"\\leq "),
        (r">=", r"\\geq "),
        (r"\+/-", r"\\pm "),
        # LaTeX's thousands separators
        (r"(?<=\d)(?:\{,\}|,\\! ?|\\[,!] ?)(?=\d{3}(?!\d))", ","),
        (r"\{,\}", ","),
        (r"(?<=[\d)])( ?)\*\*\1(?=[\d(])", "^"),  # Python's power
        (r"\\!|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?", ""),  # sizes of brackets
        (rf"{_DEGREES} {{0,3}}C\b", " degrees Celsius"),
        (rf"{_DEGREES} {{0,3}}F\b", " degrees Fahrenheit"),
        (_DEGREES, ""),
        # Markup without meaning: environments, colours, HTML, emphasis, quotes, currency signs and spacing
        (r"\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}|\\(?:text)?color\{\w+\}", " "),
        (r"</?(?:b|i|u|p|em|strong|br|answer)>|\*\*|__|[`\"“”~]|\\?[$€£¥₹]", " "),
        (r"(?<!\\)\\(?:[,;: ()\[\]]|(?:q?quad|displaystyle|checkmark|blacksquare|qed|bf|rm|[Ll]arge)(?![a-z]))", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        # "3:15 p.m." becomes "3:15p", so that the suffix is not read as a unit
        (r"(\d:\d\d) {0,3}(?i:(a)|p)\.?[mM]\b", lambda time: time[1] + ("a" if time[2] else "p")),
        (r"(?<=\d) ?([AP])\.M\b\.?", r" \1M"),
        (r"\\%|(?i:\b(?:per ?cent|pct)\b)", "%"),
        (r"(?i:\b(?:negative|(?<=\bis )minus)) +(?=[\d\\⟦])", "-"),
        # "3k", unless the k is a variable in a formula
        (r"(?<![\d.,{^])(?<![\w)}][-+*/])(?<![\w)}] [-+*/] )(\d[\d.,]*+) ?[kK]\b(?! ?[-+^=/]|\()", r"\1 thousand"),
        (r"[^\S\n]+", " "),
        (r" ?\n\s*", "\n"),
        (r"\n(?=&? ?=)", " "),  # a calculation that goes on in the next line
        (r"⟦\s*⟧", ""),
        (r"(/ ?12 ?= ?⟦?[\d.]+⟧?) dozen\b", r"\1"),  # in "84 / 12 = 7 dozen" it is a unit
        # "a) 2 b) 3" becomes the list "; 2; 3"
        (
            rf"{_ITEM_LABEL}(?:-?[\d⟦\\].{{0,40}}?\s{_ITEM_LABEL})+",
            lambda labelled_list: re.sub(rf"\.?\s?{_ITEM_LABEL}", "; ", labelled_list[0]),
        ),
    )
]
# A decimal with an optional power of ten, or a fraction with an optional whole part; then any scale words.
_NUMBER = re.compile(
    rf"""
    (?P<sign>[-+]?) \ ?
    (?: (?: (?P<decimal>{DECIMAL}) (?: [eE](?P<e>[-+]?\d{{1,4}}) )?
            (?: \ ?(?:\\times|\\cdot|\*|x)\ ?10\^(?P<power>\d{{1,4}}|-\d{{1,4}}|\{{[-+]?\d{{1,4}}\}}) )? )
      | (?: (?P<whole>\d+) (?:\ |(?=\\)) )? (?P<latex>\\frac\{{)?
        (?P<above>-?\d+) (?(latex)\}}\{{|\ ?/\ ?) (?P<below>0*[1-9]\d*) (?(latex)\}})
    )
    (?P<scales>(?:\ ?{SCALE})*)
    """,
    re.VERBOSE,
)
_MAX_NUMBER_CHARS = 1000


def normalize_latex(text: str) -> str:
    """Remove fonts, spacing, currency signs and math delimiters, write symbols in LaTeX, and mark boxes as ⟦...⟧."""
    text = _WIDE.sub(_as_ascii, text)
    text = re.sub(r"[⁰¹²³⁴-⁹⁻]+", lambda power: f"^{{{power[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub(r"[¼-¾⅐-⅞]", _vulgar_fraction, text)
    text = re.sub(r"[\u200b-\u200f\u2060\ufeff]", "", text)  # invisible characters
    text = re.sub(r"[^\S\n]+", " ", text)
    text = text.translate(_SYMBOLS)
    text = re.sub(r"<answer>((?:(?!</?answer>).)*)</answer>", rf"{OPEN}\1{CLOSE}", text, flags=re.DOTALL)
    if re.search(r"^ ?1[.)] .*\n(?:.*\n){0,20} ?2[.)] ", text, re.MULTILINE):  # drop the numbers of a numbered list
        text = re.sub(r"^ ?\d{1,2}[.)] ", "", text, flags=re.MULTILINE)
    text = "\n".join(map(_without_exclamation, text.split("\n")))
    text = _replace_commands(text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def parse_number(expression: str) -> Fraction | None:
    """Return the exact value of a decimal or a fraction of integers, or None for any other expression.

    A power of ten, or a word such as "million", may follow the number.
    """
    if len(expression) > _MAX_NUMBER_CHARS:
        return None
    while expression[:1] + expression[-1:] in ("()", "[]", "{}"):
        if "," in expression and expression[0] != "{":  # (1,200) is a pair
            return None
        expression = expression[1:-1].strip()
    match = _NUMBER.fullmatch(expression)
    if not match:
        return None
    if match["decimal"]:
        power = int(match["e"] or 0) + int((match["power"] or "0").strip("{}"))
        value = Fraction(re.sub("[, ]", "", match["decimal"])) * Fraction(10) ** power
    else:
        value = int(match["whole"] or 0) + Fraction(int(match["above"]), int(match["below"]))
    for word in re.findall(SCALE, match["scales"]):
        value *= SCALES.get(word.casefold(), 1)
    return -value if match["sign"] == "-" else value


def is_decimal(expression: str) -> bool:
    """Whether the expression is just an integer or a decimal number."""
    return re.fullmatch(rf"-?{DECIMAL}", expression) is not None


def _as_ascii(match: re.Match[str]) -> str:
    return str(int(match[0])) if match[0].isdecimal() else unicodedata.normalize("NFKC", match[0])


def _vulgar_fraction(match: re.Match[str]) -> str:
    """Write a character such as ½ in LaTeX."""
    numerator, denominator = unicodedata.normalize("NFKC", match[0]).split("\u2044")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _without_exclamation(line: str) -> str:
    """Replace a "!" that ends a sentence or an equation with a full stop. Any other "!" is a factorial, and stays."""
    if not re.search(r"=|(?<![\\a-zA-Z])[a-zA-Z]{2}", line):
        return line
    return re.sub(r"(?<![!\\])!+(?=\**(?: ?$| [A-Z]| [^\x00-\x7f]))", ".", line)


def _replace_commands(text: str) -> str:
    """Drop font commands, and put `OPEN` and `CLOSE` around each box's content. An unclosed command stays."""
    edits: list[tuple[int, int, str]] = []  # start, end and replacement
    open_braces: list[re.Match[str]] = []
    for brace in _BRACE.finditer(text):
        if brace.lastgroup or brace[0] == "{":
            open_braces.append(brace)
        elif brace[0] == "}" and open_braces:
            opening = open_braces.pop()
            if opening.lastgroup == "box":
                edits += [(*opening.span(), OPEN), (*brace.span(), CLOSE)]
            elif opening.lastgroup == "font":
                edits += [(*opening.span(), " "), (*brace.span(), " ")]
    pieces = []
    position = 0
    for start, end, replacement in sorted(edits):
        pieces += [text[position:start], replacement]
        position = end
    return "".join(pieces) + text[position:]
