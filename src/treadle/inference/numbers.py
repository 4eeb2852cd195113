"""Reading the number that a text gives as its answer."""

import re
from fractions import Fraction

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3}(?!\d))?|(?<![\w.])\.\d+"
_NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![\w)])-[$€£]?)?       # after a digit or a word, a dash is no sign
    (?P<top>{_DECIMAL})
    (?:\ ?/\ ?(?P<bottom>-?(?:{_DECIMAL})))?
    """,
    re.VERBOSE | re.ASCII,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac(?:\{([^{}]*)\}|(\d))(?:\{([^{}]*)\}|(\d))")
_POWER_OF_A_UNIT = re.compile(r"(?<=[a-z}])\^\{?\d\}?")
_SPELLINGS = {"{,}": ",", ",\\!": ",", "\\,": "", "\\$": "$", "\N{MINUS SIGN}": "-"}


def read_number(text: str) -> Fraction | None:
    """From the last \\boxed{}, else after the last ####, else the last number. None if there is none."""
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    text = _LATEX_FRACTION.sub(lambda match: f"{match[1] or match[2]}/{match[3] or match[4]}", text)
    if "\\boxed{" in text:
        result = _up_to_closing_brace(text.rpartition("\\boxed{")[2]).rpartition("=")[2]
        numbers = list(_NUMBER.finditer(_POWER_OF_A_UNIT.sub("", result)))
        if len(numbers) > 1 or "\\sqrt" in result or "\\pi" in result:  # an expression, whose value is none of them
            return None
    elif "####" in text:
        numbers = list(_NUMBER.finditer(text.rpartition("####")[2]))[:1]
    else:
        numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def _up_to_closing_brace(text: str) -> str:
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()]
    return text


def _value(number: re.Match[str]) -> Fraction | None:
    try:
        value = Fraction(number["top"].replace(",", ""))
        if number["bottom"]:
            value /= Fraction(number["bottom"].replace(",", ""))
    except (ValueError, ZeroDivisionError):  # Python refuses numbers of thousands of digits
        return None
    return -value if number["minus"] else value
