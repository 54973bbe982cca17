"""Takes passwords and tokens out of commands and configs before they are stored."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(password|passwd|secret|token|(api|access|secret|wandb)[-_]?key)$", re.I
)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]+:)[^/@\s]+@")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")
_MAX_CONFIG_DEPTH = 8
# The URL of a messaging service is its password. It has a scheme of its own, or is a web hook.
_PLAIN_SCHEMES = (
    "https?|wss?|s?ftp|file|s3a?|gc?s|az|abfss?|hdfs|hf|memory|nfs|tcp|udp|unix|ipc|grpc|ray|env|git"
    "|ssh|sqlite|postgres(?:ql)?|mysql|redis|mongodb"
)
_REST_OF_URL = r"""[^\s"'\\<>]+"""
_SERVICE_URL = re.compile(
    rf"(?:\b|(?<=\\[nt]))((?!(?:{_PLAIN_SCHEMES})://)(?<![+.-])(?<!\\)[a-z][a-z0-9]{{1,20}}://"
    rf"""|https://(?=[^\s"']{{0,80}}?hook)){_REST_OF_URL}"""
)
_secrets: set[str] = set()


def keep_secret(urls: Iterable[str]) -> None:
    """Has these URLs hidden from now on, whatever they look like."""
    _secrets.update(url for url in urls if "://" in url)


def without_service_urls(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, HIDDEN)
    return _SERVICE_URL.sub(rf"\1{HIDDEN}", text) if "://" in text else text


def _without_urls_secrets(text: str) -> str:
    return _URL_PASSWORD.sub(rf"\1{HIDDEN}@", without_service_urls(text))


def without_secrets(command: Sequence[str]) -> list[str]:
    """Returns the command with the values of secret options and URL passwords hidden."""
    cleaned = []
    hide_next = False
    for word in command:
        name, equals, _ = word.partition("=")
        is_secret = bool(_SECRET_NAME.search(name))
        if hide_next:
            cleaned.append(HIDDEN)
        elif is_secret and equals:
            cleaned.append(f"{name}={HIDDEN}")
        else:
            cleaned.append(_without_urls_secrets(word))
        hide_next = is_secret and not equals and word.startswith("-")
    return cleaned


def without_addresses(plain: Any) -> Any:
    """Returns a plain config without objects' addresses, by which any two runs would differ."""
    if isinstance(plain, dict):
        return {key: without_addresses(item) for key, item in plain.items()}
    if isinstance(plain, list):
        return list(map(without_addresses, plain))
    return _ADDRESS.sub("", plain) if isinstance(plain, str) else plain


def plain_config(value: object, depth: int = 0) -> Any:
    """Returns a dict, dataclass or argparse namespace as JSON data, with its secrets hidden."""
    if isinstance(value, str):
        return _without_urls_secrets(value)
    if value is None or isinstance(value, (bool, int)):
        return value
    if isinstance(value, float):
        return value if value - value == 0 else str(value)
    try:
        if depth < _MAX_CONFIG_DEPTH:
            if hasattr(type(value), "__dataclass_fields__"):
                value = {name: getattr(value, name) for name in value.__dataclass_fields__}  # type: ignore[attr-defined]
            elif type(value).__name__.endswith("Namespace"):
                value = vars(value)
            if isinstance(value, Mapping):
                return {
                    str(key): HIDDEN
                    if isinstance(item, str) and _SECRET_NAME.search(str(key))
                    else plain_config(item, depth + 1)
                    for key, item in value.items()
                }
            if isinstance(value, (list, tuple, set, frozenset)):
                return [plain_config(item, depth + 1) for item in value]
            if type(value).__module__ == "numpy" and getattr(value, "size", 1e9) <= 100:
                return plain_config(value.tolist(), depth + 1)  # type: ignore[attr-defined]
        return plain_config(str(value)[:500])
    except Exception:
        return f"<{type(value).__name__}>"
