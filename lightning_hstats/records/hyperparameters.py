"""A run's hyperparameters as they are stored: flat, plain, and without secrets.

Numbers and flags are kept. Text is hidden unless it is plainly a name or a path, and its key does not name a secret.
"""

import ast
import hashlib
import math
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import islice
from numbers import Integral, Real
from typing import Any

_MOST, _LONGEST, _DEEPEST = 2000, 200, 6  # values, characters of one, and levels of nesting
_LONGEST_NAME, _LONGEST_WORD = 80, 22  # characters

_PIECES = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")  # of "SmolLM2": Smol, LM, 2
# Both are matched against a key's words, joined by spaces. The second also fits harmless names, such as "embed_tokens".
_SECRET = re.compile(r"secret|passw|passphrase|passcode|credential|(token|pwd)\b|(api|access|private) ?key")
_MAYBE_SECRET = re.compile(
    r"tokens$|(keys?|pass|hook|auth|cookies?)\b|^value$|^env(iron(ment)?)?$|^env vars?$|\b(pw|creds?|authorization"
    r"|authentication|login|dsn|notify|bearer|jwt|pat|otp|pin|sas|salt|sig|signature|session|licen[sc]e|headers?)\b"
)
_PASSWORD = re.compile(r"(password|passwd|passphrase|passcode|pwd|secret|\bpin|api ?key)$")

_HIDDEN = re.compile(r"<hidden [\da-f]{2,4}>")
_PATH_START = re.compile(r"(s3a?|r2|gs|gcs|az|hf|hdfs|file|memory)://|[A-Za-z]:[\\/]|~?/")
_NAME = re.compile(r"(?!-)[\w.,+*{}/\\-]*(:\d\d?)?")  # the ending is a device's index
_HOST = re.compile(r"[\w.-]+\.[a-z]{2,}/")  # a URL without its scheme
_ISSUED_TOKEN = re.compile(r"hf_|sk[-_]|gh[pousr]_|github_pat_|glpat-|xox.-|AKIA|ASIA|AIza")


def stored_form(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return numbers, flags, texts and None by dotted key. Other objects are left out, since a repr may hold anything.

    >>> stored_form({"adam": {"betas": (0.9, 0.95)}, "add_bos_token": True, "data": "s3://bucket/x", "net": object()})
    {'adam.betas': '[0.9, 0.95]', 'add_bos_token': True, 'data': 's3://bucket/x'}
    >>> stored_form({"cmd": "train.py --epochs 3", "wandb": {"apiKey": "abc"}})
    {'cmd': '<hidden 74ed>', 'wandb.apiKey': '<hidden 4b>'}
    """
    return dict(islice(_flat((), given, is_secret=False), _MOST))


def without_secrets(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored hyperparameters for a report. Until 0.3.0, most text was stored as it was given.

    >>> without_secrets({"betas": "[0.9, 0.95]", "argv": "['--token', 'abc']", "cmd": "<hidden 01ab>"})
    {'betas': '[0.9, 0.95]', 'argv': '<hidden 15>', 'cmd': '<hidden 01ab>'}
    """
    given = dict(stored)
    for key, value in stored.items():
        if isinstance(value, str) and value.startswith("["):
            with suppress(ValueError, SyntaxError):
                given[key] = ast.literal_eval(value)
    return stored_form(given)


def _flat(path: tuple[str, ...], value: Any, is_secret: bool) -> Iterator[tuple[str, Any]]:
    """Yield what is stored of a value. With ``is_secret``, what surrounds it says that its text is a secret."""
    if isinstance(value, Namespace):
        value = vars(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    elif isinstance(value, Set):
        value = sorted(value, key=str)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        items = list(islice(value, _LONGEST))
        texts = [item for item in items[:-1] if isinstance(item, str)]
        is_secret |= any(text.startswith("-") or _names_a_secret(text) for text in texts)  # as in ["--token", "abc"]
        if all(map(_is_plain, items)):
            text = str([_plain(item) for item in items])
            is_readable = all(_is_readable(item, is_secret) for item in items)
            while len(shown := str([_plain(item) for item in items])) > _LONGEST:
                items[-2:] = ["..."]
            yield ".".join(path), shown if is_readable else _hidden(text, is_secret)
            return
        value = dict(enumerate(items))
    if _is_plain(value):
        is_readable = _is_readable(value, is_secret) and not _is_numeric_password(path[-1], value)
        yield ".".join(path), _plain(value) if is_readable else _hidden(str(_plain(value)), is_secret)
    elif isinstance(value, Mapping) and len(path) < _DEEPEST:
        for key, item in islice(value.items(), _LONGEST if path else _MOST):
            name = str(key)
            may_be_secret = _names_a_secret(name) or any(_MAYBE_SECRET.search(_words(part)) for part in name.split("."))
            shown = name if _is_readable_key(name) else _hidden(name, is_secret)
            yield from _flat((*path, shown), item, is_secret or may_be_secret)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, Real | str | Enum | os.PathLike)


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value if type(value.value) is str else value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real) and math.isfinite(value):
        return float(value)
    return str(value)


def _hidden(text: str, is_secret: bool) -> str:
    """Return a fingerprint that tells texts apart, and is too short to single one out.

    Equal texts must look equal in all runs, so anyone can compute it for a guess. A whole hash would confirm the guess.
    This one fits one guess in 256 where the text is known to be a secret, and one in 65,536 elsewhere.
    """
    digits = 2 if is_secret or _names_a_secret(text) else 4
    digest = hashlib.sha256(b"lightning_hstats " + text.encode(errors="backslashreplace")).hexdigest()
    return f"<hidden {digest[:digits]}>"


def _words(name: str) -> str:
    return " ".join(_PIECES.findall(name[:_LONGEST])).lower()


def _names_a_secret(name: str) -> bool:
    return bool(_SECRET.search(_words(name)))


def _is_numeric_password(key: str, value: Any) -> bool:
    """A YAML file or a command line turns ``password: 123456`` into a number."""
    return isinstance(value, Integral) and int(value) >= 1000 and bool(_PASSWORD.search(_words(key)))


def _is_readable(value: Any, is_secret: bool) -> bool:
    if value is None or isinstance(value, Real) or value in ("", "..."):
        return True
    text = _plain(value)
    if _HIDDEN.fullmatch(text):
        return True
    if is_secret or len(text) > _LONGEST or _ISSUED_TOKEN.match(text) or _HOST.match(text):
        return False
    start = _PATH_START.match(text)
    rest = text[start.end() :] if start else text
    if start or "/" in rest or rest.endswith(".ckpt"):
        if not _names_a_secret(rest):
            rest = re.sub(r"(?<=\w)=(?=\w)", "-", rest)  # as in "lang=en/epoch=3.ckpt"
        if start:
            rest = re.sub(r"(?<=\w) (?=\w[\w ]*[/\\])", "_", rest)  # in a folder's name, and not between arguments
    elif len(text) > _LONGEST_NAME:
        return False
    return bool(_NAME.fullmatch(rest)) and not _looks_random(rest)


def _is_readable_key(name: str) -> bool:
    """A key may be data too, as in a table of limits by access token."""
    name = _HIDDEN.sub("", name)
    is_token = _ISSUED_TOKEN.match(name) and re.search(r"[A-Za-z\d]{16}", name)
    is_name = len(name) <= _LONGEST and re.fullmatch(r"[\w .,+*/()\[\]^$|-]*(@\d+)?", name) and not _HOST.match(name)
    return bool(is_name) and not is_token and not _looks_random(name)


def _looks_random(text: str) -> bool:
    """Whether some part is like a generated key, and unlike words and numbers.

    >>> [_looks_random(text) for text in ("Qwen2ForCausalLM", "Mixtral-8x7B", "x7Kq2mZp9w", "9f86d081884c7d65")]
    [False, False, True, True]
    """
    for digits in re.findall(r"(?<![^\W_])[\da-fA-F-]{16,}", text):
        if re.search(r"\d[a-fA-F].*\d[a-fA-F]", digits.replace("e-", "")):  # hexadecimal, but not "1e-4"
            return True
    for run in re.findall(r"[\w+/-]{20,}", text, re.ASCII):  # Base64 has separators of its own
        capitals = sum(map(str.isupper, run))
        if capitals > len(run) / 5 and len(re.findall(r"[a-z][A-Z]", run)) > 1 and _share_in_words(run) < 0.5:
            return True
    for chunk in re.findall(r"[A-Za-z\d]{8,}", text):
        pieces = _PIECES.findall(chunk)
        if len(pieces) > 3 and _share_in_words(chunk) < (0.5 if len(chunk) > 12 else 0.25):
            return True
        if len(pieces) > 5 and len(chunk) < 3 * len(pieces):
            return True
        if not all(map(_could_be_a_word, pieces)):
            return True
    return False


def _share_in_words(text: str) -> float:
    pieces = _PIECES.findall(text)
    words = [piece for piece in pieces if len(piece) > 2 and re.search(r"[aeiouy]", piece, re.IGNORECASE)]
    return len("".join(words)) / len("".join(pieces))


def _could_be_a_word(piece: str) -> bool:
    if piece.isdigit():
        return len(piece) <= len("20250101120000")
    is_pronounceable = len(piece) < 8 or not re.search(r"[^aeiouy]{6}", piece, re.IGNORECASE)
    return is_pronounceable and len(piece) <= _LONGEST_WORD
