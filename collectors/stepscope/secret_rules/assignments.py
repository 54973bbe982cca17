"""Finds the secrets that a text gives a name: `NAME=value`, `"name": "value"`, `--name value`."""

from __future__ import annotations

import re
import string

from stepscope.secret_rules import Span, names
from stepscope.secret_rules.names import JUDGED_CHARS, Secrecy
from stepscope.secret_rules.patterns import lazy

# Characters. Only the end of a name matters, and whether it begins as an option does.
MAX_NAME_CHARS = 80

_NAME_CHARACTERS = string.ascii_letters + string.digits + "_.-"
_SEPARATOR = (
    r"""(?:_?\d{1,2})?(?P<separator>(?:\\{0,3}["']\]?)?[ \t]{0,40}"""
    r"""(?:=>|=(?!=)|:(?!:)|\||\.{3,80}|(?<=["']),)[ \t]{0,40}|[ \t]{1,40})(?=\S)"""
)
# Each pattern begins with fixed text, which `re` finds many times faster than alternatives.
_NAME_ENDS = [
    (beginning, lazy(beginning + rest + _SEPARATOR))
    for beginning, rest in (
        ("pass", "(?:word|wd|phrase)?"),
        ("pwd", ""),
        ("secret", "s?"),
        ("credential", "s?"),
        ("auth", "(?:orization)?"),
        ("cookie", ""),
        ("token", ""),
        ("key", "s?"),
    )
]
_VALUE = lazy(
    r"""[bfru]?(?:"(?P<double>(?:[^"\\\n]|\\.)*)|'(?P<single>(?:[^'\\\n]|\\.)*)"""
    r"""|(?P<quote>\\{1,3}["'])(?P<escaped>(?:(?!(?P=quote)).)*))"""
    r"""|[\[(](?P<sequence>["'][^\])\n]*)"""
    # A bare value ends at a blank or a quote, or where the next `name=` begins.
    r"""|(?P<bare>(?:[^\s"'\\&,;|]|\\(?![\\"'nr])|[&,;|](?![\w.-]{1,40}[=|]))+)"""
)
_CLOSING_MARKS = ",;|)]}"
_HEADER_VALUE = lazy(r"""(?:[^"'\\\n]|(?<==)"[^"\n]*")+""")
_AUTHORIZATION_SCHEME = lazy(r"(?i)(?:bearer|basic|token|bot|api-?key|negotiate|ntlm) +")
_SIGNED_AUTHORIZATION = lazy(r"(?i)(?:digest|oauth|aws4-[\w-]{1,20}) +")
_REST_OF_PHRASE = lazy(r"""[^,"'\n]+""")
# Tracebacks quote source lines, in which a secret's name is followed by code.
_CODE = lazy(r"[A-Za-z_][A-Za-z_.]*[(\[]|(?:self|args|cfg|config|os|settings)\.|[{\[(]")
_ANGLE_BRACKETS = lazy(r"<[A-Za-z][\w .-]{0,60}>")  # as in `<your token>`, and HIDDEN
_PROSE = lazy(r"[A-Za-z]{1,15}[,.]? [A-Za-z]+(?![\w=:])")
_COMMON_WORD = lazy(
    "(?i)to|or|and|is|in|if|for|was|not|must|flag|option|argument|expected|required|missing|invalid"
    "|please|failed|denied|set|ok|str|bytes"
)


def find(text: str, lowered: str) -> list[Span]:
    """Returns the secret values. `lowered` is the text in lower case, and of the same length."""
    spans = []
    for beginning, pattern in _NAME_ENDS:
        if beginning in lowered:
            position = 0
            while match := pattern.search(lowered, position):
                position = match.end()
                if span := _secret_after(text, match):
                    spans.append(span)
                    position = max(position, span[1])
    return spans


def _secret_after(text: str, match: re.Match[str]) -> Span | None:
    name_end, start = match.span("separator")
    before = text[max(0, name_end - MAX_NAME_CHARS) : name_end]
    lead = before.rstrip(_NAME_CHARACTERS)
    name, lead = before[len(lead) :], lead[-1:]
    name = name[1:] if lead == "\\" else name  # after the \n of a printed string
    name = "password" if lead == ";" and name.lower() == "pwd" else name  # in ODBC's strings
    if names.secrecy_of(name) is Secrecy.PLAIN:
        return None
    sign = match["separator"].strip(" \t\\\"']")
    is_option = name.startswith("-")
    if sign in ("", ",") and not is_option:
        return None
    value = _VALUE.match(text, start, start + JUDGED_CHARS)
    if value is None or value.lastgroup is None:
        return None
    kind = value.lastgroup
    if name.lower().endswith(("authorization", "cookie")) and (
        span := _secret_of_header(text, name, value.start(kind))
    ):
        return span
    is_setting = is_option or lead in ("?", "&") or (name.isupper() and sign == "=")
    if kind == "bare":
        is_secret = _is_bare_secret(text, value, name, sign, is_setting)
        # A path that ends in such a name is followed by an error, as in "/etc/passwd: denied".
        if lead == "/" and sign == ":":
            is_secret = is_secret and names.looks_random(value[kind])
    elif kind == "sequence":
        is_listed = names.secrecy_of(name) is Secrecy.SECRET or name.lower() == "auth"
        is_secret = is_listed and not name.lower().endswith("token")
    else:
        is_secret = names.is_secret(name, value[kind], is_setting)
    if not is_secret:
        return None
    if kind == "bare" and sign == ":" and name.lower().endswith("passphrase"):
        return (_REST_OF_PHRASE.match(text, start) or value).span()
    return _span_of(_VALUE.match(text, start) or value)


def _is_bare_secret(
    text: str, value: re.Match[str], name: str, sign: str, is_setting: bool
) -> bool:
    """Whether a value without quotes is a secret, and neither code nor a sentence's next word."""
    start, end = _span_of(value)
    word = text[start:end]
    if word.startswith("--") or _COMMON_WORD.fullmatch(word):
        return False
    if _CODE.match(value[0]) or _ANGLE_BRACKETS.match(text, start):
        return False
    is_own_name = word.lower() == name.lstrip("-").replace("-", "_").lower()
    if is_own_name or (sign == "" and word.startswith("-")):
        return False
    is_password = names.secrecy_of(name) is Secrecy.PASSWORD
    if sign == ":" and not is_password and _PROSE.match(text, start, start + JUDGED_CHARS):
        return False
    return names.is_secret(name, word, is_setting) or names.is_secret(name, word.rstrip("."), False)


def _span_of(value: re.Match[str]) -> Span:
    kind = value.lastgroup or 0
    secret = value[kind].rstrip(_CLOSING_MARKS) if kind == "bare" else value[kind]
    return value.start(kind), value.start(kind) + len(secret)


def _secret_of_header(text: str, name: str, start: int) -> Span | None:
    """Returns what follows an Authorization header's scheme, or all of a header's cookies."""
    if name.lower().endswith("cookie"):
        has_cookies = "=" in text[start : start + MAX_NAME_CHARS].split(" ")[0]
        secret = _HEADER_VALUE.match(text, start) if has_cookies else None
    elif scheme := _AUTHORIZATION_SCHEME.match(text, start):
        credential = _VALUE.match(text, scheme.end())
        if credential is None or text.startswith(("{", "$", '"', "'"), scheme.end()):
            return start, start  # Code that builds the header holds no secret.
        return _span_of(credential)
    elif scheme := _SIGNED_AUTHORIZATION.match(text, start):
        secret = _HEADER_VALUE.match(text, scheme.end())
    else:
        return None
    return secret.span() if secret else None
