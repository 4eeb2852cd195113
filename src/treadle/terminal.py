"""Users' text must not drive a terminal. Results leave through `show`, and messages through `errors.notice`."""

import re
import sys

_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNDECODED_BYTES = range(0xDC80, 0xDD00)
"""How Python holds the bytes of a file name that are not UTF-8."""


def escaped(text: str) -> str:
    """With control characters, but for tabs and line breaks, spelled out as in \\x1b."""
    return _CONTROL.sub(_spelled, text)


def _spelled(match: re.Match[str]) -> str:
    code = ord(match[0])
    if code in _UNDECODED_BYTES:
        return f"\\x{code & 0xFF:02x}"
    return repr(match[0])[1:-1]


def show(result: object = "", end: str = "\n", flush: bool = False) -> None:
    """Print to stdout. A pipe or a file gets the exact text, and a terminal gets it escaped."""
    text = str(result)
    if is_terminal():
        text = escaped(text)
    show_unescaped(text + end, flush)


def show_unescaped(text: str, flush: bool = False) -> None:
    """For text with colours of treadle's own, in which the caller has escaped the rest."""
    try:
        sys.stdout.write(text)
        if flush:
            sys.stdout.flush()
    except OSError as error:
        error.filename = "stdout"
        raise


def is_terminal() -> bool:
    # While a progress bar is drawn, rich stands in for stdout, and obeys the codes that it is given.
    return getattr(sys.stdout, "rich_proxied_file", sys.stdout).isatty()
