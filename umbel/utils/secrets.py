"""Keeping tokens, keys and passwords out of everything that a run writes.

A value is a secret if it was given under a name such as `token` or `api_key`, in an option, an environment variable, a
header, a flag or a URL. Those values are masked wherever they occur. Options, commands and error messages are also
searched for text that merely looks like a secret. Rows and completions are not, because they may legitimately be about
passwords.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

MASK = "[secret]"

_CREDENTIAL_NAME = re.compile(
    r"(.*_)?((api|access|auth|hub|hf|bearer|private|session|refresh)_?(key|token)|(pg)?passw(or)?d|credential|"
    r"authorization|cookie)|.*secret.*|token"
)
# These also name ordinary settings, such as `answer_key` and `stop_token`, so the value has to look like a credential.
_DOUBTFUL_NAME = re.compile(r"(.*_)?(key|token|pwd|pass|auth|signature|sig|pat)")
_CREDENTIAL = re.compile(r"(?=.*[\dA-Z].*[\dA-Z])[^\s<>\[\]/][^\s<>]{7,}")
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"://(?:[^/\s:@]*:)?(?P<value>[^/\s@]+)@",
        r"(?i)\b(?:bearer|authorization: basic)\s+(?P<value>[\w.~+/=-]{8,})",
        r"\b(?P<value>(?:hf_[A-Za-z0-9]{30}|sk-[\w-]{16}|gh[pousr]_\w{20}|github_pat_|AKIA[A-Z0-9]{16}|AIza\w{20})[\w-]*)",
        r"""(?<![\w.-])(?P<name>[\w.-]{1,64})(?=["']?\s?[=:]\s?(?P<quote>["'])(?P<value>[^"'\n]+)(?P=quote))""",
        r"""(?<![\w.-])(?P<name>[\w.-]{1,64})(?=(?:=|: (?=\S{16}))(?P<value>[\w%+/=.~:-]{8,})(?![\w(\[]))""",
        r"(?<!\S)--(?P<name>[\w-]{1,64})(?= (?P<value>[^\s-]\S*))",
    )
]
_SHORTEST, _LONGEST_WORD, _ANY = 8, 15, "0123456789"

_remembered: set[str] = set()


def remember_secrets(value: Any) -> None:
    """Register the secrets in these options, command or URL, so that they are masked in all later output."""
    _remembered.update(_secrets_in(value))


def remember_headers(headers: Mapping[str, str] | None) -> None:
    """Register the secrets in HTTP headers. Every custom `X-` header counts as one, whatever its name."""
    custom = [{"api_key": value} for name, value in (headers or {}).items() if name.lower().startswith("x-")]
    remember_secrets([headers, *custom])


def remember_settings(values: Mapping[str, Any]) -> None:
    """Register the secrets among a function's keyword arguments or an object's attributes, without searching data."""
    is_searched = {name: isinstance(each, str) or name in ("headers", "env") for name, each in values.items()}
    remember_secrets({name: each for name, each in values.items() if is_searched[name] or _is_secret(name, _ANY)})


def remember_attributes(given: Any) -> None:
    """Register the secrets in an object's attributes. For a bound method, its instance is searched too."""
    for each in (given, getattr(given, "__self__", None)):
        remember_settings(getattr(each, "__dict__", {}))


def mask_known(value: Any) -> Any:
    """Return a JSON value in which the remembered secrets and those of the environment are masked."""
    return _masked(value, _known())


def mask_secrets(value: Any) -> Any:
    """Return options, a command or an error message without known secrets, and without anything shaped like one."""
    if isinstance(value, dict):
        return {name: MASK if _is_secret(name, each) else mask_secrets(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(MASK if name else mask_secrets(each) for name, each in _after_flags(value))
    if type(value) is not str:
        return value
    for secret in sorted(_secrets_in(value), key=len, reverse=True):
        value = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", MASK, value)
    return mask_known(value)


def _is_secret(name: Any, value: Any) -> bool:
    if not isinstance(name, str) or not isinstance(value, str):
        return False
    name = re.sub(r"\W|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_").rstrip("0123456789_").removesuffix("s")
    return bool(_CREDENTIAL_NAME.fullmatch(name) or (_DOUBTFUL_NAME.fullmatch(name) and _CREDENTIAL.fullmatch(value)))


def _known() -> list[str]:
    """Return the values to mask, longest first. Short values and plain words would match too much ordinary text."""
    given = {name: text for name, text in os.environ.items() if _is_secret(name, text) or "://" in text}
    values = [
        each
        for each in _remembered | _secrets_in(given)
        if len(each) >= _SHORTEST and not each.startswith(("/", "~"))
        if not (len(each) <= _LONGEST_WORD and each.replace("_", "").isalpha() and each.islower())
    ]
    forms = {form for each in values for form in (each, quote(each, safe=""), unquote(each))}
    return sorted(forms, key=len, reverse=True)


def _secrets_in(value: Any) -> set[str]:
    if isinstance(value, Mapping):
        listed = ((name, each if isinstance(each, list | tuple) else [each]) for name, each in value.items())
        named = {each for name, items in listed for each in items if _is_secret(name, each)}
        return named.union(*(each.split()[-1:] for each in named), _secrets_in(list(value.values())))
    if isinstance(value, list | tuple):
        return set().union(*({each} if name else _secrets_in(each) for name, each in _after_flags(value)))
    found = (match for shape in _SHAPES for match in shape.finditer(value)) if isinstance(value, str) else ()
    values = {each["value"] for each in found if _is_secret(each.groupdict().get("name", "secret"), each["value"])}
    return values - {MASK, MASK[:-1]}


def _after_flags(words: Sequence[Any]) -> Iterator[tuple[bool, Any]]:
    """Yield `(is_secret, word)` for each word of a command. A word is secret if it follows a flag like `--api-key`."""
    for flag, word in zip([None, *words], words, strict=False):
        is_flag = isinstance(flag, str) and flag.startswith("--") and "=" not in flag
        yield is_flag and _is_secret(flag, word) and not word.startswith("--"), word


def _masked(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
    elif isinstance(value, dict) and secrets:
        return {name: _masked(each, secrets) for name, each in value.items()}
    elif isinstance(value, list) and secrets:
        return [_masked(each, secrets) for each in value]
    return value
