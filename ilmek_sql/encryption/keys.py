"""Keys as users supply them. No message quotes one, not even a bad one."""

import base64
import re
import string
from collections.abc import Sequence

from ilmek.errors import ArgumentError

KEY_BYTES = 32
# Docker's env files keep quotes, and some editors begin a file with a byte order mark.
_AROUND_A_KEY = f"{string.whitespace}\N{NO-BREAK SPACE}\N{ZERO WIDTH NO-BREAK SPACE}\"'"
_HOW_TO_MAKE_ONE = "make one with `openssl rand -base64 32`"


def checked_keys(keys: object) -> list[bytes]:
    if isinstance(keys, str | bytes | bytearray) or not isinstance(keys, Sequence):
        raise ArgumentError(
            f"keys takes a list with the newest key first, as in keys=[key], not a {type(keys).__name__}"
        )
    # "$NEW,$OLD" ends in a comma while there is no old key. An empty first one is refused, or OLD would take its place.
    given = [(number, key) for number, key in enumerate(keys, 1) if not isinstance(key, str) or key.strip()]
    if not given:
        raise ArgumentError(
            "keys or ILMEK_KEYS is empty, so nothing would be encrypted; give it a key, or leave it out"
        )
    if given[0][0] != 1:
        raise ArgumentError("key 1 in keys or ILMEK_KEYS is empty, and it is the one that encrypts; see that it loads")
    return [_key(key, f"key {number} in keys or ILMEK_KEYS") for number, key in given]


def _key(key: object, name: str) -> bytes:
    if isinstance(key, str):
        return _decoded(key.strip(_AROUND_A_KEY), name)
    if not isinstance(key, bytes | bytearray):
        fix = "pass its get_secret_value()" if hasattr(key, "get_secret_value") else _HOW_TO_MAKE_ONE
        raise ArgumentError(f"{name} is a {type(key).__name__}, not {KEY_BYTES} bytes or their base64 or hex; {fix}")
    if len(key) != KEY_BYTES:
        raise ArgumentError(
            f"{name} has {len(key)} bytes, and a key has {KEY_BYTES}; "
            f"if it is base64 or hex, pass it as a str, or else {_HOW_TO_MAKE_ONE}"
        )
    return bytes(key)


def _decoded(text: str, name: str) -> bytes:
    if re.fullmatch("[0-9a-fA-F]{64}", text):
        return bytes.fromhex(text)
    if re.fullmatch("[A-Za-z0-9+/_-]{43}=?", text):
        return base64.urlsafe_b64decode(text[:43] + "=")  # it takes both alphabets
    fix = "give each key as an item of its own" if "," in text else f"a password will not do, so {_HOW_TO_MAKE_ONE}"
    raise ArgumentError(
        f"{name} has {len(text)} characters, and is not {KEY_BYTES} bytes in base64 (44 characters) or hex (64); {fix}"
    )
