"""One value to ciphertext and back. This format is stored, so it never changes; a new one gets a new mark.

    $ilmek1$ <key's id: 8 hex> $ <salt: 24 hex> $ <base64 of a 12-byte nonce, the AES-256-GCM ciphertext and its tag>

Random nonces are safe for 2**32 values under one AES key, which a large database would pass. So a user's key encrypts
nothing itself: HKDF derives an AES key from it for each salt, and a process draws a new salt long before that limit.
Nothing depends on a counter being right, so forks, threads and repeated writes need no care.
"""

import os
import re
from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from ilmek.errors import ArgumentError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

MARK = "$ilmek1$"
_NONCE, _SALT, _ID = 12, 12, 4  # bytes
_KEY_ID = slice(len(MARK), len(MARK) + 2 * _ID)
_HEADER = _KEY_ID.stop + 2 * _SALT + 2
_REST_OF_HEADER = re.compile(r"[0-9a-f]{8}\$[0-9a-f]{24}\$[A-Za-z0-9+/=]+\Z").match
_VALUES_FOR_EACH_SALT = 2**16


class UnknownKey(Exception):
    """Its argument is the id of the key that the value needs."""


class NotAuthentic(Exception):
    """The value has been changed, or belongs in another place."""


def is_sealed(text: object) -> bool:
    """The rest of a header counts too, or one changed byte in the mark would make a value pass for plain."""
    return type(text) is str and (text.startswith(MARK) or _REST_OF_HEADER(text, len(MARK)) is not None)


def key_id_of(sealed: str) -> str:
    return sealed[_KEY_ID]


class Cipher:
    """Seals with the first key, and opens with any. `place` is authenticated with the value, and is not stored."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        by_id = {_derived(key, b"ilmek key id")[:_ID].hex(): key for key in keys}
        self.key_ids = list(by_id)
        self._aes = lru_cache(maxsize=1024)(partial(_aes, by_id))
        self._header, self._values_left = "", 0

    @property
    def prefix(self) -> str:
        """How every value begins that the first key has sealed."""
        return f"{MARK}{self.key_ids[0]}$"

    def seal(self, text: str, place: str) -> str:
        if self._values_left <= 0:
            self._header, self._values_left = f"{self.prefix}{os.urandom(_SALT).hex()}$", _VALUES_FOR_EACH_SALT
        self._values_left -= 1
        header, nonce = self._header, os.urandom(_NONCE)
        body = nonce + self._aes(header).encrypt(nonce, text.encode(), place.encode())
        return header + b2a_base64(body, newline=False).decode()

    def open(self, sealed: str, place: str) -> str:
        aes = self._aes(sealed[:_HEADER])
        try:
            body = a2b_base64(sealed[_HEADER:], strict_mode=True)
            # Decoding ignores the spare bits of the last character, so a change to them would pass unseen.
            if b2a_base64(body[-(len(body) % 3 or 3) :], newline=False).decode() == sealed[-4:]:
                return aes.decrypt(body[:_NONCE], body[_NONCE:], place.encode()).decode()
        except _refusals():
            pass
        raise NotAuthentic


def _aes(keys: dict[str, bytes], header: str) -> "AESGCM":
    key_id = key_id_of(header)
    if not header.startswith(MARK) or not header.isascii() or not key_id.isalnum():
        raise NotAuthentic
    if key_id not in keys:
        raise UnknownKey(key_id)
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(_derived(keys[key_id], header.encode()))


def _derived(key: bytes, purpose: bytes) -> bytes:
    try:
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF
    except ModuleNotFoundError as error:
        raise ArgumentError("keys need the package cryptography; install the extra ilmek[encryption]") from error
    return HKDF(SHA256(), 32, salt=None, info=purpose).derive(key)


def _refusals() -> tuple[type[Exception], ...]:
    from cryptography.exceptions import InvalidTag

    return InvalidTag, ValueError
