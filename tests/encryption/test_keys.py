"""Keys as users supply them, and the cipher."""

import base64
import os
import subprocess
import sys
import traceback

import pytest
from pydantic import SecretStr

from ilmek import ArgumentError, run
from ilmek_sql import SQLCheckpointer
from ilmek_sql.cli.command import keys_in_environment
from ilmek_sql.encryption.cipher import Cipher, NotAuthentic, UnknownKey, is_sealed
from ilmek_sql.encryption.keys import checked_keys
from tests.encryption.clinic import NEW, OLD, SHEETS
from tests.support.processes import ROOT

KEY = bytes(range(224, 256))  # its base64 has both "+" and "/"
BASE64 = base64.b64encode(KEY).decode()


async def test_each_usual_form_is_the_same_key(sqlite_url):
    forms = [bytearray(KEY), BASE64, f" {BASE64}\n", BASE64[:-1], base64.urlsafe_b64encode(KEY).decode()]
    async with SQLCheckpointer(sqlite_url, keys=[KEY]) as store:
        await run(SHEETS, {"lines": ["çay"]}, thread_id="t", checkpointer=store)
    for key in (*forms, KEY.hex(), KEY.hex().upper(), f'"{BASE64}"', f"'{BASE64}'", f"\ufeff{BASE64}\r\n"):
        async with SQLCheckpointer(sqlite_url, keys=(key,)) as store:
            assert (await store.stored_state("t"))["lines"][0] == "çay"


@pytest.mark.parametrize("text", [f"{BASE64},{NEW.hex()}", f" {BASE64} , {NEW.hex()},\n", f"{BASE64}\n{NEW.hex()}"])
def test_a_variable_lists_keys_by_commas_or_spaces(text, monkeypatch):
    monkeypatch.setenv("ILMEK_KEYS", text)
    assert checked_keys(keys_in_environment()) == [KEY, NEW]


@pytest.mark.parametrize("text", [f"{BASE64},", f'"{BASE64},{BASE64}"'])
def test_a_variable_that_serves_the_command_serves_the_library(text, monkeypatch):
    monkeypatch.setenv("ILMEK_KEYS", text)
    assert set(checked_keys(text.split(","))) == set(checked_keys(keys_in_environment())) == {KEY}


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        (KEY, r"keys=\[key\]"),
        (BASE64, r"keys=\[key\]"),
        ({KEY, NEW}, "newest key first"),
        ([], "leave it out"),
        ([""], "leave it out"),
        (["", BASE64], "key 1 in keys or ILMEK_KEYS is empty"),
        ([None], "key 1 in keys or ILMEK_KEYS is a NoneType"),
        ([NEW, KEY[:16]], "key 2 in keys or ILMEK_KEYS has 16 bytes, and a key has 32"),
        ([BASE64.encode()], "pass it as a str"),
        ([KEY.hex()[:32]], "openssl rand -base64 32"),
        ([f"{BASE64},{BASE64}"], "an item of its own"),
        ([SecretStr(BASE64)], "get_secret_value"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_bad_key_gets_its_fix_and_is_not_quoted(sqlite_url, keys, fix):
    with pytest.raises(ArgumentError, match=fix) as caught:
        SQLCheckpointer(sqlite_url, keys=keys)
    assert_no_key("".join(traceback.format_exception(caught.value)))


def assert_no_key(text):
    assert not any(form in text for form in (BASE64[:8], KEY.hex()[:8], repr(KEY)[2:14]))


def test_no_repr_shows_a_key(sqlite_url):
    store = SQLCheckpointer(sqlite_url, keys=[KEY])
    assert_no_key(repr([store, *map(vars, (store, store._encryption, store._encryption.cipher))]))


def test_cryptography_is_needed_only_with_keys(sqlite_url):
    code = f"""
import asyncio, sys
sys.modules["cryptography"] = None
import ilmek_sql.cli
from ilmek_sql import SQLCheckpointer
asyncio.run(SQLCheckpointer({sqlite_url!r}).threads())
SQLCheckpointer({sqlite_url!r}, keys=[bytes(32)])
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stderr.endswith("keys need the package cryptography; install the extra ilmek[encryption]\n")


@pytest.mark.parametrize("text", ["1", "12", "1ç"])  # each length of base64's padding
def test_no_change_of_one_character_passes(text):
    cipher = Cipher([NEW, OLD])
    sealed = cipher.seal(text, "place")
    assert cipher.open(sealed, "place") == text
    for at in range(len(sealed)):
        for other in {*map(chr, range(1, 128)), "ç"} - {sealed[at]}:
            changed = f"{sealed[:at]}{other}{sealed[at + 1 :]}"
            assert is_sealed(changed)
            with pytest.raises((NotAuthentic, UnknownKey)):
                cipher.open(changed, "place")


def test_no_aes_key_seals_many_values_and_no_nonce_repeats():
    cipher = Cipher([NEW])
    sealed = [cipher.seal("1", "place") for _ in range(2**16 + 1)]
    headers, bodies = zip(*(each.rsplit("$", 1) for each in sealed), strict=True)
    assert (len(set(headers)), len({body[:16] for body in bodies})) == (2, len(sealed))
    assert {Cipher([OLD, NEW]).open(each, "place") for each in (sealed[0], sealed[-1])} == {"1"}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_repeats_no_nonce_of_its_parent():
    cipher, (reading, writing) = Cipher([NEW]), os.pipe()
    cipher.seal("1", "place")
    if (pid := os.fork()) == 0:
        os.write(writing, cipher.seal("1", "place").encode())
        os._exit(0)
    os.waitpid(pid, 0)
    os.close(writing)
    with open(reading) as pipe:
        theirs = pipe.read()
    assert cipher.open(theirs, "place") == "1"
    assert theirs != cipher.seal("1", "place")
