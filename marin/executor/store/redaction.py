"""Keeps credentials out of records, which are shared more widely than the environment they came from."""

import os
import re

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|(^|_)KEY($|_)", re.IGNORECASE)
_URL_USER = re.compile(r"(?<=://)[^/\s@]+@")
_URL_QUERY = re.compile(r"(https?://[^\s?]+)\?[^\s'\"]+")
_SHORTEST_SECRET = 8


def redact(text: str) -> str:
    """`text` without the values of secret-looking environment variables, and without logins and signatures in URLs."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_NAME.search(name):
            text = text.replace(value, f"<{name}>")
    return redact_url(text)


def redact_url(text: str) -> str:
    return _URL_QUERY.sub(r"\1?<hidden>", _URL_USER.sub("<hidden>@", text)) if "://" in text else text
