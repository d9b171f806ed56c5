"""Recognising English that "qualifies" a value: it denies, hedges, bounds or scales the value, or offers several.

The math grader gives no reward for a qualified answer. `final_answer.py` passes a whole text through `insert_cues`,
and then asks the other functions about the prose before a value, after it, or between two values.

The file has word lists first, then the patterns built from them, then the functions. In the patterns, ⟦ and ⟧ are the
ends of a box.
"""

import re

# Words that link a qualifier to its value and add nothing, as in "I do not *think that the answer is* 5".
_FILLER = (
    r"a|an|the|my|our|i|we|you|it|its|it's|that|that's|this|there|then|is|are|was|be|been|being|would|will|should|can|do|"
    r"does|also|even|just|well|to|as|of|equals?|exactly|precisely|really|simply|clearly|definitely|certainly|indeed|"
    r"about|around|roughly|approximately|final|correct|right|true|case|answers?|result|value|solution|number|total|sum|"
    r"think|believe|say|said|claim|conclude|sure|certain|know|therefore|thus"
)
_NOT = r"not|\w+n't|isnt|cannot|never|neither|nor|no (?:way|longer|es)|by no means"
# "not 3"
_DENIAL = rf"{_NOT}|wrong|incorrect|false|untrue|impossible|unlikely|deny|doubt|reject|rule out"
# "maybe 3"
_HEDGE = (
    r"maybe|perhaps|possibly|possible|probably|potentially|presumably|likely|might|either|whether|"
    r"(?:may|could)(?= (?:also |well )?be\b)|alternatively|alternative|otherwise|guess|guessing|unsure|uncertain"
)
# "4, no wait, 3"
_CORRECTION = r"no|wait|actually|sorry|oops|correction|rather|i mean|hmm+"
# "3 rather than 4"
_CONTRAST = r"not|never|rather than|instead of|as opposed to"
# "at least 3"
_BOUND = (
    r"at (?:the very )?(?:least|most)|than(?: or equal to)?|(?<!left )over|under|above|below|exceeds?|beyond|nearly|"
    r"up to|almost|close to|near|between|except|excluding|(?:any|every)\w+(?: \w+)? but|is no|"
    r"(?:different|far|apart|differs) from|unequal to|instead of|opposed to"
)
# "3 times 4"
_OPERATOR = (
    r"plus|minus|times|(?:divided|multiplied) by|over|point|modulo|choose|out of|raised to|to the power(?: of)?|"
    r"(?:more|less|fewer) than"
)
# "3 and a half"
_PART = r"half|halves|(?:third|quarter|fourth|fifth|sixth|seventh|eighth|ninth|\w*(?:ten|hundred|thousand|illion)th)s?"
# "twice 3", "the root of 3"
_FUNCTION = (
    rf"twice|thrice|double|triple|quadruple|negative|root|half(?: of)?|"
    rf"(?:{_PART}|root|square|cube|factorial|reciprocal|inverse|opposite|negative|negation|multiple|factor|power|"
    r"logarithm|sine|cosine) of"
)
# Numbers as words
_SPELLED = (
    r"zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen|"
    r"(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
)
# "3 squared", "3 hundreds"
_MULTIPLIER = (
    r"squared|cubed|factorial|doubled|tripled|halved|negated|negative$|tens|hundreds|thousands|dozens|\w+illions?|"
    r"mil|mln|bln|grand|gross|score|halves|fold|ish|root|square$|below zero|to the \w+(?:th|nd|rd)|and change|"
    rf"in (?:thousands|\w+illions)|[百千万亿]\w*|(?!half|quarters(?! of))(?:{_PART})(?!(?: -)? grade)"
)
# After one of these, another number is a circumstance or a reason, not a second answer: "72 clips *in* 2 months".
_SUBORDINATE = (
    r"in|for|per|after|before|of|each|every|from|with|on|at|by|over|during|across|among|into|to|when|while|where|"
    rf"which|who|that|as|so|because|since|given|than|he|she|they|we|you|{_CONTRAST}"
)
# With these, "to" leads from a calculation to its result, and not to the end of a range: "1 + 2 is *equal* to 3".
_BECOMES = (
    r"equal\w*|equiv\w+|equat\w+|come|comes|came|amount\w*|adds?|added|sums?|totals?|works?|leads?|gets?|us|"
    r"(?:simplif|evaluat|reduc|round|correspond|convert|translat|comput|calculat|resolv|multipl|increas|decreas)\w+"
)
# Common units, between which an answer may be converted: "36 inches, or 3 feet".
_MEASURE = r"(?:year|month|week|day|hour|minute|second|yard|pound|ounce|dollar|cent|\w*meter)s?|feet|foot|ft|inches"

_UNIT = r"(?: [\w']+){0,3}"  # any few words after a number
_FILLERS = rf"(?: (?:{_FILLER}|[,:(#])(?!\S))*"
# Any series of filler words, hedges, conjunctions and punctuation.
_LINKS = rf"(?: (?:{_FILLER}|{_HEDGE}|or|and|but|else|though|[^\w ])(?!\S))*+"
_REACH = 300  # how many characters of prose are read on one side of a value
# A lookahead: the next word voices no doubt.
_NO_DOUBT = r"(?!\b(?:maybe|perhaps|\w+[ai]bly|guess|I\b|(?:un)?sure|doubt|likely answer))"
# Part of a clause that has no box and voices no doubt.
_CLAUSE = rf"(?:{_NO_DOUBT}(?:[^\n,.:;⟦⟧]|\.\d|,\d{{3}}\b)){{0,80}}"
# An "aside" looks like a qualifier or a second answer, but belongs to something else.
_ASIDE = re.compile(
    # "The least possible value is 5"; "they add up to 5"; "she needs at least 5"; "after 3 days, 5 remain"
    rf"(?i)\bthe (?:(?:number|sum) (?:of|who)|m\w+imum|(?!best)\w+est|least|most|only(?= possible))\b{_CLAUSE}"
    rf" {_NO_DOUBT}(?:{_DENIAL}|{_HEDGE})\b(?=[a-z ]{{0,40}} (?:is|was)\b)"
    rf"|\b(?:adds?|sums?|round\w*)(?: [\d.]+)? up to\b"
    rf"|\b(?<!n[o']t )(?:need\w*|requires?|must|can)(?: (?!(?:{_FILLER}|not)\b)\w+)? (?:at least|at most|up to)\b"
    rf"|(?:^|[\n.,:]| so| and) ?{_NO_DOUBT}(?:since|because|as|when|(?:after|in|on|at|of|out|for|with|from|by|\w+ing)"
    rf"(?![^,\n]*\b(?:is|are|we|gives?|gets?|yields?)\b))\b{_CLAUSE},"
    rf"(?= (?:the |⟦|\S{{1,9}} ?=|[\d.,]+ (?!or|and)[a-z]))"
    # "⟦5⟧ in 3 years"; "⟦5⟧ primes less than 12"; "60 inches, or ⟦5⟧ feet"; "7 girls and ⟦5⟧ boys"; "x = 2, y = ⟦5⟧"
    r"|⟧ (?:(?:in|of|out of)(?= [\d.,]+ (?!or|and)[a-z])|\w+ (?:over|between|old|(?:more|less|fewer) than)\b)"
    rf"|\d (?P<unit>{_MEASURE}) ?,? or(?= ⟦[^⟦⟧]*⟧? ?\b(?!(?P=unit))(?:{_MEASURE})\b|(?<=cents, or) ⟦)"
    rf"|(?:\d|(?P<box>⟧)) (?!{_MEASURE})(?P<noun>\w+s) and(?= (?(box)\d+|⟦\d+⟧) (?!(?P=noun)|is\b|as\b)\w+s\b)"
    rf"|\b(?P<name>\w+) ?={_CLAUSE}(?:,| and)(?= (?:and )?(?!⟦?(?P=name) ?=)(?:[^\s=]+ ?= ?)?⟦)"
    rf"|⟧ ?,?{_CLAUSE}\b(?:at|when|for) \w ?={_CLAUSE} or(?= \w ?=)|⟧ ?, and(?= the (?!other|(?:{_FILLER})\b)\w+ is)"
)
# An "offer" presents one more value as an answer. `_ALSO` matches its "is also fine" or "works too".
_FINE = r"(?:fine|ok|okay|correct|right|valid|possible|acceptable|possibility|option|answer|works?)"
_ALSO = rf"{_FILLERS} (?:(?:also|another|equally){_FILLERS} {_FINE}|{_FINE} (?:too|as well))\b"
_OFFER = re.compile(  # "another option is 6"; "6 is also fine"
    r"(?i)\b(?:(?:an)?other (?:option|possibility|answer|try|choice)(?: is| gives|:)|another is|so (?:is|does))(?= )"
    rf"|⟧ ?,? and the other is|(?<!\S)(?=(?:\w = )?[-\d⟦\\]\S*+(?<![.,])(?: \w+)?{_ALSO})"
)
# Words that are removed from a gold answer, which is trusted.
DOUBT = re.compile(rf"(?i)\b(?:{_HEDGE}|if|suppose|assum\w+|wrong|incorrect|false)\b")
# Words that announce an answer: "Final result:".
CONCLUSION = r"(?i:\b(?:final|correct|actual) (?:result|value|solution)(?: is)?|\bfinal(?: \w+:)?|(?:^|\n)result) ?:?"


def _pattern(text: str) -> re.Pattern[str]:
    """Compile a pattern for the output of `_words`. `text` must start with a space. Only whole words match."""
    return re.compile(rf"(?:{text})(?!\S)")


# Prose before a value that denies, hedges, bounds or changes it.
_BEFORE = _pattern(
    rf" (?:{_DENIAL}|{_HEDGE}|if|unless|suppose|assume|assuming){_FILLERS}$"
    rf"| (?:{_BOUND}|{_FUNCTION})(?: (?:about|\())?$"
)
# Like `_BEFORE`, for a plain value only. These words are harmless before a calculation: "twice as many, or 2 * 3 = 6".
_BEFORE_VALUE = _pattern(
    rf" or{_FILLERS}$| (?:{_OPERATOR})$| (?:{_SPELLED}) (?:to|and|,)$"
    # A negation reaches to the end of its clause, but not out of "those who did not pass are 5".
    rf"| (?:{_NOT})(?! (?:is|are|was|were) )(?: (?!(?:is|are|was|were|equals|but|so|and|he|she|they)\b)[a-z']+){{0,3}}$"
)
# Prose after a value that scales, bounds or doubts it.
_AFTER = _pattern(
    # "3 squared"; "3 hours and a half"; "3 times ten"; "3 at most"; "3, maybe"; "3 or more"
    rf"^(?: \))?(?: [(-])?(?: (?:full|whole))? (?:{_MULTIPLIER})"
    rf"|^{_UNIT}(?: [,(-])? (?:and|plus|minus|less|point) (?:(?:a|an|{_SPELLED}) (?:- )?)?(?:{_PART}|bit)"
    rf"|^(?: ,)? (?:{_OPERATOR}|to|and) (?:{_SPELLED}|itself)|^(?: ,)? (?:{_SPELLED})(?: ,|$)|^ (?:plus|minus)$"
    rf"|^{_UNIT}(?: [,(-])? (?:at (?:least|most|best|worst)|and (?:up|above|over|more)|give or take)"
    rf"|^{_UNIT}(?: \))? \?| (?!either|possible)(?:{_HEDGE})| not (?:sure|certain|really)| unless| doubt it"
    r"| or (?:more|less|fewer|so|higher|lower|greater|thereabouts)"
)
# Prose after a value that takes it back.
_RETRACTION = _pattern(
    # "3, which is wrong"; "3 is not the answer"; "3. Just kidding"; "3. I am not sure"
    rf"^{_UNIT}(?:(?: [,.;(-])?(?: (?:but|{_CORRECTION}|,))* (?:which|that|this|it|(?:the|this|that|my) answer))?"
    rf"(?: (?:is|was|seems|would be|must be|'s)(?: \w+ly)? (?:wrong|incorrect|false|impossible|a mistake|a lie)"
    rf"|(?: (?:is|was|does|would|can))? (?:{_NOT})(?: (?:be|the|my|final|a))*"
    r" (?:answer|correct|right|true|it|solution))"
    rf"|^{_UNIT}(?: [,.;(-])+"
    r" (?:just kidding|scratch that|(?:no|nope|wrong|incorrect)(?= [.,)]|$)|not(?= really| [.)]))"
    rf"|^{_UNIT} \.(?: (?:but|i|am|i'm))* not (?:sure|certain)"
)
# "3 apples, or"
_ALTERNATIVE = _pattern(r"^(?:(?: [\w']+){0,3}(?: [^\w ])+|(?: [\w']+)?) or(?! (?:equivalently|in other words|simply))")
# Where the clause of a value ends, and a reason or another sentence begins.
_EXPLANATION = re.compile(r" (?:\.|because|since)(?!\S)")
# A word that introduces a second answer.
_CUE = _pattern(rf" (?:or|{_HEDGE}|{_CORRECTION})")


def _words(prose: str) -> str:
    """Return the prose in lower case, with one space before each word or sign, and a full stop for each line break."""
    prose = re.sub(r"\b(that|it)'s", r"\1 is", prose.lower()).replace("\n", ".")
    prose = re.sub(r"\^\{?-?\d\}?|/[a-z]+", "", prose)  # so that a unit such as m/s^2 is one word
    prose = re.sub(r"\.[. ]+", ".", prose)
    return "".join(f" {word}" for word in re.findall(r"\w+(?:'\w+)?|[^\s⟦⟧*']", prose))


def insert_cues(text: str) -> str:
    """Insert words that make a text's structure plain to the other functions here.

    An "or" goes before a value that is offered as one more answer. A "so" goes after an aside, which keeps the aside
    from qualifying the next value.
    """
    text = _OFFER.sub(r"\g<0> or ", text).replace("  ", " ")
    return _ASIDE.sub(r"\g<0> so", text)


def qualified_before(prose: str, is_calculation: bool) -> bool:
    """Whether the prose that leads up to a value, or to a calculation of it, denies, hedges, bounds or changes it."""
    # A line break after these words does not end the sentence.
    words = _words(re.sub(r"(:|\b(?:is|be|is not|isn't|to|than|least|most))\n", r"\1 ", prose[-_REACH:]))
    return bool(_BEFORE.search(words) or (not is_calculation and _BEFORE_VALUE.search(words)))


def qualified_after(prose: str) -> bool:
    """Whether the prose that follows a value scales, bounds, doubts or retracts it."""
    words = _words(prose[:_REACH])
    return bool(_AFTER.search(_EXPLANATION.split(words)[0]) or _RETRACTION.search(words))


def offers_alternative(prose: str) -> bool:
    """Whether the prose that follows a value goes on with "or"."""
    return _ALTERNATIVE.search(_words(prose[:_REACH])) is not None


def names_another_phrase(prose: str, phrase: str) -> bool:
    """Whether the prose after `phrase`, an answer in words, goes on to name another one, as in "Maybe south"."""
    cue = rf"(?: but)?{_FILLERS} (?:{_HEDGE}|(?!no \w)(?:{_CORRECTION})|{CONCLUSION})(?: no| ,)*{_FILLERS}"
    sentences = _words(prose[:_REACH]).split(" .")
    without_phrase = [sentence for sentence in sentences if f"{_words(phrase)} " not in f"{sentence} "]
    return any(re.match(rf"{cue}(?: \w+){{1,2}}\W*$| (?!it|th)\w+{_ALSO}", sentence) for sentence in without_phrase)


def is_filler(prose: str) -> bool:
    """Whether the prose consists only of filler words and punctuation."""
    return re.fullmatch(rf"(?: (?:{_FILLER}|[^\w ])(?!\S))*+", _words(prose)) is not None


def is_function_word(word: str) -> bool:
    """Whether the word only links others, and so is no unit or name."""
    return re.fullmatch(rf"{_LINKS}| (?:{_SUBORDINATE})", _words(word)) is not None


def is_contrast(between: str) -> bool:
    """Whether the second of two values is named only to be ruled out: "68 apples, not 70"."""
    return bool(re.fullmatch(rf"{_UNIT}(?: (?:[,;(-]|and))* (?:{_CONTRAST})", _words(between)))


def is_operation(between: str) -> bool:
    """Whether two values are operands: "3 times 4"."""
    return bool(re.fullmatch(rf"(?: \w+)? (?:{_OPERATOR})| (?:in|of|by|to the)", _words(between)))


def is_list_separator(between: str) -> bool:
    """Whether two values are items of a list or the ends of a range."""
    list_joint = (
        r"(?: [\w']+){0,2}?(?: (?:[,;&(]|or|and|as well as|vs(?: \.)?|versus))+(?: (?:also|then|even|about|\W))*"
    )
    range_joint = rf"(?!.* (?:{_BECOMES})(?: (?:up|down|out))? to$){_UNIT} (?:to|through)"
    return bool(re.fullmatch(rf"{list_joint}|{range_joint}|(?: (?:{_MEASURE}))?", _words(between)))


def is_second_guess(between: str) -> bool:
    """Whether the second of two values is offered besides the first, in the same sentence or the next."""
    words = _words(between)
    return words.count(" .") <= 1 and bool(re.search(rf" (?:or|{_HEDGE}){_LINKS}$", words))


def is_rival_answer(between: str) -> bool:
    """Whether a value that follows the marked answer is a second answer, rather than part of a remark."""
    sentence, *later_sentences = _words(between).split(" .")
    if not later_sentences:
        sentence, *reasons = _EXPLANATION.split(sentence)
        is_parallel = len(sentence.split()) < 3 or re.search(r" (?:,|and)(?!\S)", sentence)
        is_subordinate = re.search(rf" (?:{_SUBORDINATE})(?!\S)", sentence)
        return not reasons and bool(_CUE.search(sentence) or (is_parallel and not is_subordinate))
    # In a later sentence, only a cue and filler may stand before the value: "Or maybe it is 4".
    lead = later_sentences[-1]
    return bool(_CUE.search(lead)) and is_filler(_CUE.sub("", re.sub(r" (?:but|and)\b", "", lead)))
