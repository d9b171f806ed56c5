"""The currency sign beside a number, by the name that Unicode gives it."""

import re
import unicodedata

from nemo_rl.envs.math.notation import DECIMAL, SCALE, number

_REACH = 3000  # characters
# "€" is the "euro", and "₹" is the "rupee". All but a few historical signs come before U+2100.
CURRENCY_NAMES = {
    sign: unicodedata.name(sign).removesuffix(" SIGN").split()[-1].lower()
    for sign in map(chr, range(0x2100))
    if unicodedata.category(sign) == "Sc"
}
_SIGN = f"[{''.join(CURRENCY_NAMES)}]"
_AMOUNT = re.compile(
    rf"(?:(?P<before>{_SIGN}) ?(?:\\boxed\{{)?)?(?P<amount>{DECIMAL}(?: {SCALE})?)(?:\}}? ?(?P<after>{_SIGN})(?!\d))?"
)
_MATH_DELIMITER = re.compile(r"(?<!\\)\$")


def currency_of(reply: str, value: object) -> str:
    """The name of the sign beside the last mention of `value` in a reply, or "" if it has none."""
    text = reply[-_REACH:]
    if re.search(r"(?<!\\)\$(?!\d)", text):  # it closes a formula, so only "\$" is a dollar in this text
        text = _MATH_DELIMITER.sub(" ", text)
    for match in reversed(list(_AMOUNT.finditer(text.replace(r"\$", "$")))):
        if (amount := number(match["amount"])) is not None and value in (amount, -amount):
            return CURRENCY_NAMES.get(match["before"] or match["after"], "")
    return ""
