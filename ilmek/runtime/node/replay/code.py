"""A digest of the code that begins an operation: the node, and each function between it and the call on `ctx`.

Comments, line numbers and a function's own name do not count. Bytecode differs between versions of Python, so code
that was digested under another version is compared by the names and constants that it uses.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import islice, pairwise
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any, NamedTuple

_PYTHON = f"{sys.version_info.minor:x}"
NOT_THE_USERS = frozenset({"ilmek", "ilmek_sql", "asyncio", "contextlib"})
_KEYED_METHODS = frozenset({"step", "undo", "call"})
_MOST_CACHED = 4096


class CodeDigest(NamedTuple):
    exact: str  # of its bytecode
    portable: str  # of its names and constants, which do not depend on the version of Python
    keys: frozenset[str]  # the keys of steps and calls that are written out in it
    questions: int  # its mentions of `interrupt`


class Asker(NamedTuple):
    """`digest` is stored: the exact and the portable digest, the Python version, the place of the call, and the
    number of questions, joined by dots."""

    digest: str
    keys: frozenset[str]
    codes: tuple[CodeType, ...]

    def covering(self, codes: Collection[CodeType], defaults: list[str]) -> "Asker":
        """The same call, with this as the code that makes it."""
        return self._replace(digest=".".join((*_joint_digests(codes, defaults), *self.digest.split(".")[2:])))

    def is_same_code(self, stored: str) -> bool:
        (exact, portable, python, *_), ours = stored.split("."), self.digest.split(".")
        return exact == ours[0] if python == _PYTHON else portable == ours[1]

    def is_same_place(self, stored: str) -> bool:
        return stored.split(".")[3] == self.digest.split(".")[3]

    def has_more_questions(self, stored: str) -> bool:
        return int(self.digest.split(".")[4]) > int(stored.split(".")[4])


# Keyed by ids, since hashing a code object reads all of it. Each value holds its code objects, so no id is reused.
_askers: dict[tuple[int, ...], tuple[Asker, list[CodeType]]] = {}


def find_asker(frame: FrameType, root: FrameType | None, node: Callable[..., Any] | None) -> Asker:
    """`root` is the outermost frame of the asyncio task. `node` is given if that task is not the node's own."""
    outer = None if node is None else _code_of(node)
    key: tuple[int, ...] = (id(outer), id(frame.f_code), frame.f_lasti)
    caller = frame
    while caller is not root and caller.f_back is not None:
        caller = caller.f_back
        key += (id(caller.f_code), caller.f_lasti)
    if (found := _askers.get(key)) is None:
        if len(_askers) >= _MOST_CACHED:
            _askers.clear()
        frames = [each for each, _ in islice(walk_stack(frame), len(key) // 2)]
        found = _askers[key] = _asker(frames, outer), [*(each.f_code for each in frames), *filter(None, [outer])]
    return found[0]


def _asker(frames: list[FrameType], outer: CodeType | None) -> Asker:
    frames = [each for each in frames if str(each.f_globals.get("__name__")).partition(".")[0] not in NOT_THE_USERS]
    codes = (*(each.f_code for each in frames), *filter(None, [outer]))
    digests = [code_digest(code) for code in codes]
    parts = (
        *_joint_digests(codes, []),
        _PYTHON,
        _hash([(each.f_lineno or 0) - each.f_code.co_firstlineno for each in frames], 2),
        str(sum(each.questions for each in set(digests))),
    )
    return Asker(".".join(parts), frozenset().union(*(each.keys for each in digests)), codes)


def _joint_digests(codes: Collection[CodeType], defaults: list[str]) -> tuple[str, str]:
    digests = [code_digest(code) for code in codes]
    return (
        _hash(sorted({each.exact for each in digests}) + sorted(defaults), 4),
        _hash(sorted({each.portable for each in digests}) + sorted(defaults), 3),
    )


def _code_of(fn: Callable[..., Any]) -> CodeType | None:
    while hasattr(fn, "func"):  # a partial
        fn = fn.func
    fn = inspect.unwrap(fn)
    return getattr(fn, "__code__", None) or getattr(type(fn).__call__, "__code__", None)


@lru_cache(maxsize=_MOST_CACHED)
def code_digest(code: CodeType) -> CodeDigest:
    exact: list[object] = []
    words: set[str] = set()
    keys: set[str] = set()
    questions = 0
    for each in with_nested(code):
        instructions = [one for one in dis.get_instructions(each) if one.opname not in ("NOP", "EXTENDED_ARG")]
        for one in instructions:
            used = _words_of(one, each)
            words.update(used)
            is_jump = one.opcode in dis.hasjrel or one.opcode in dis.hasconst
            exact.append((one.opname, used or (None if is_jump else one.arg)))
        keys.update(
            str(second.argval)
            for first, second in pairwise(instructions)
            if first.opcode in dis.hasname and first.argval in _KEYED_METHODS and second.opname == "LOAD_CONST"
        )
        questions += len(
            {one.positions for one in instructions if one.opcode in dis.hasname and one.argval == "interrupt"}
        )
    return CodeDigest(_hash(exact, 8), _hash(sorted(words - {"None", ".0"}), 8), frozenset(keys), questions)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def _words_of(instruction: dis.Instruction, code: CodeType) -> list[str]:
    opcode = instruction.opcode
    if opcode in dis.hasconst:
        return _constants(code.co_consts[instruction.arg or 0])
    is_name = opcode in dis.hasname or opcode in dis.haslocal or opcode in dis.hasfree
    return _constants(instruction.argval) if is_name or instruction.opname == "LOAD_SMALL_INT" else []


def _constants(value: object) -> list[str]:
    if isinstance(value, tuple | frozenset):
        words = [word for item in value for word in _constants(item)]
        return words if isinstance(value, tuple) else sorted(words)
    return [] if isinstance(value, CodeType) else [value if isinstance(value, str) else repr(value)]


def _hash(value: object, size: int) -> str:
    return blake2b(ascii(value).encode(), digest_size=size).hexdigest()
