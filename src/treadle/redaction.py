"""Keeping the secrets of URLs, and Hub tokens, out of files and messages. Other text stays as it is."""

import re
import traceback
from typing import Any

BLANK = "***"
URL_START = re.compile(r"[a-z][a-z0-9+]+:/", re.IGNORECASE)
"""With one slash, which is what `Path` leaves of two."""

_URL = re.compile(r"(?P<scheme>\b[a-z][a-z0-9+]{0,31}://)(?P<rest>[^\s\"<>]+)", re.IGNORECASE)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}\b")
_HOST = re.compile(r"(\[[^\]]*\]|[^:]*)(:\d*)?")
_CLOSING_PUNCTUATION = ".,:;)'"
_CONTAINER_SCHEMES = ("abfs://", "abfss://", "wasb://", "wasbs://")
"""In Azure's URLs, what precedes the @ is a container."""
_PUBLIC_PARAMETERS = {"dl", "download", "export", "format", "inline", "raw", "ref", "rev", "revision", "version"}
"""Any other parameter of a query may be a credential."""


def without_secrets(text: str) -> str:
    """With the user, the password and the query's values of each URL blanked."""
    return _HUB_TOKEN.sub(BLANK, _URL.sub(_blanked_url, text))


def values_without_secrets(value: Any) -> Any:
    """The same for each string in nested lists and dictionaries."""
    if isinstance(value, str):
        return without_secrets(value)
    if isinstance(value, dict):
        return {values_without_secrets(key): values_without_secrets(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(values_without_secrets, value))
    return value


def blank_exception(error: BaseException | None) -> None:
    """Take the secrets out of an exception, and out of those that led to it, in place."""
    if error is None:
        return
    if _has_secret(str(error)):
        error.args = (without_secrets(str(error)),)
        if isinstance(error, OSError) and error.errno is not None:  # its text is made of these, and not of args
            error.strerror = values_without_secrets(error.strerror)
            if error.filename is not None:
                error.filename = without_secrets(str(error.filename))
    earlier = error.__cause__ or error.__context__
    if earlier is not None:
        # Libraries build their messages from attributes of their own, so the whole chain gives way to its text.
        text = "".join(traceback.format_exception(earlier))
        if _has_secret(text):
            error.__cause__ = Exception("(with secrets blanked)\n" + without_secrets(text))
            error.__context__ = None


def _has_secret(text: str) -> bool:
    return without_secrets(text) != text


def _blanked_url(match: re.Match[str]) -> str:
    # urlsplit gives up on the very URLs that end up in messages, such as one with a "/" in its password.
    scheme = match["scheme"]
    rest = match["rest"].rstrip(_CLOSING_PUNCTUATION)
    punctuation = match["rest"][len(rest) :]
    if scheme.lower() not in _CONTAINER_SCHEMES:
        rest = _without_user(rest)
    address, mark, query = rest.partition("?")
    is_wildcard = not scheme.lower().startswith("http") and "=" not in query
    if query and not is_wildcard:
        query = "&".join(map(_blanked_parameter, query.split("&")))
    return f"{scheme}{address}{mark}{query}{punctuation}"


def _without_user(rest: str) -> str:
    authority = re.split("[/?#]", rest, maxsplit=1)[0]
    if "@" in authority:
        return BLANK + rest[authority.rindex("@") :]
    password_ends_later = not _HOST.fullmatch(authority) and "@" in rest
    if password_ends_later:
        return BLANK + rest[rest.rindex("@") :]
    return rest


def _blanked_parameter(parameter: str) -> str:
    name, _, value = parameter.partition("=")
    if not parameter or name.lower() in _PUBLIC_PARAMETERS:
        return parameter
    if not value.strip("="):  # a bare token, perhaps with base64's padding
        return BLANK
    return f"{name}={BLANK}"
