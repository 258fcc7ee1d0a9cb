"""Reads numbers and dates as people spell them, and refuses what could mean two things."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from tnd.errors import InputError, as_input_error
from tnd.storage.tables.rule import MARKS, spelled

_GROUPING = {".": ",", ",": "."}
_SPACES = "'’ \u00a0\u202f"
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    "|oct(?:ober)?|(?:nov|dec)(?:ember)?)"
)
_DATE = re.compile(
    rf"(?:(?:\d{{4}}|\d\d?)([-/.])\d\d?\1(?:\d{{4}}|\d\d?)|\d{{4}}[-/](?:0[1-9]|1[0-2])|\d\d?/\d{{4}}"
    rf"|(?:\w+,? )?(?:\d\d?\w*[-/. ]+)?{_MONTH}[-/., ]+(?:\d\d?\w*,? )?(?:\d{{4}}|\d\d))(?:[T ,]+\d\d?:.*)?",
    re.IGNORECASE,
)


def without_missing(texts: pa.Array, named: tuple[str, ...]) -> pa.Array:
    """Among numbers, every mark stands for a missing cell."""
    texts = pa.concat_arrays([texts]) if texts.offset else texts  # Arrow 19's if_else garbles a slice
    return pc.if_else(pc.is_in(texts, pa.array(["", *MARKS, *named])), None, texts)


def masked(numbers: np.ndarray, named: tuple[str, ...]) -> np.ndarray:
    """With NaN for the numbers that are named as missing, however they are spelled."""
    missing = pd.to_numeric(list(named), errors="coerce").astype(numbers.dtype)
    return np.where(np.isin(numbers, missing), np.nan, numbers) if len(missing) else numbers


def first_misfit(texts: pa.Array, mark: str) -> int:
    """The position of the first text that is no number with this decimal mark, or -1."""
    grouped = rf"[1-9]\d{{0,2}}([{_GROUPING[mark]}{_SPACES}]\d{{3}})+"
    number = rf"^[-+−]?(({grouped}|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
    for sample in (texts[:64], texts):
        if (at := pc.index(pc.match_substring_regex(sample, number), False).as_py()) >= 0:
            return at
    return -1


def numbers(texts: pa.Array, mark: str) -> np.ndarray | None:
    """The texts as numbers with this decimal mark, or None if they cannot all be."""
    with suppress(pa.ArrowInvalid):
        if mark == ".":
            texts[:64].cast(pa.float64())  # a failing cast is slow, so try a few first
            return texts.cast(pa.float64()).to_numpy(zero_copy_only=False)
    if first_misfit(texts, mark) >= 0:
        return None
    plain = pc.replace_substring_regex(texts, f"[{_GROUPING[mark]}{_SPACES}]", "")
    plain = pc.replace_substring(pc.replace_substring(plain, mark, "."), "−", "-")
    return plain.cast(pa.float64()).to_numpy(zero_copy_only=False)


def numbers_by_mark(texts: pa.Array, marks: list[str]) -> dict[str, np.ndarray]:
    """The numbers for each decimal mark that fits all the texts."""
    return {mark: values for mark in marks if (values := numbers(texts, mark)) is not None}


def first_ambiguous(texts: pa.Array, found: dict[str, np.ndarray], points_may_group: bool) -> str | None:
    """The first text whose value depends on the mark. 1.234 does so only if `points_may_group`."""
    if len(found) < 2:
        return None
    differing = texts.filter(np.abs(found["."] - found[","]) > 0)
    if not points_may_group:
        differing = differing.filter(pc.match_substring(differing, ","))
    return differing[0].as_py() if len(differing) else None


def ambiguous_number(text: str, where: str) -> InputError:
    advice = "give decimal as '.' or ','"
    return InputError(f"{where} has {text!r}, which may have decimals or thousands; {advice}")


def number_labels(texts: pa.Array, marks: list[str], points_may_group: bool, where: str) -> np.ndarray | None:
    """The labels as numbers, or None unless all are. 007, 2E1 and those too long for a float are codes."""
    is_code = pc.match_substring_regex(texts, r"^0\d|\d[eE]\d|^[-+]?\d{16,}$|^[-+]?[a-zA-Z]")
    if pc.any(is_code).as_py() or not (found := numbers_by_mark(texts, marks)):
        return None
    if text := first_ambiguous(texts, found, points_may_group):
        raise ambiguous_number(text, where)
    values = next(iter(found.values()))
    is_whole = np.all(values == np.rint(values)) and np.abs(values).max() < 2**53
    return values.astype(np.int64) if is_whole else values


def _times(texts: list[str], date_format: str) -> pd.DatetimeIndex:
    return pd.to_datetime(texts, format=date_format, errors="coerce", utc=True).tz_convert(None)


def _guessed_formats(texts: list[str]) -> list[str]:
    if re.match(r"\d{4}[-/.]", texts[0]):
        guesses = ["ISO8601", guess_datetime_format(texts[0])]
    else:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that a day is first, unasked
            samples = (texts[0], texts[len(texts) // 2], texts[-1])
            guesses = [guess_datetime_format(t, dayfirst=first) for t in samples for first in (False, True)]
    return [guess for guess in dict.fromkeys(guesses) if guess]


def date_labels(texts: list[str], date_format: str | None, where: str) -> np.ndarray | None:
    """The labels as dates, or None unless they are dates. Times with a zone become UTC."""
    if date_format == "text":
        return None
    if date_format is not None:
        with as_input_error(f"date_format cannot be {date_format!r}", ValueError):
            if (parsed := _times(texts, date_format)).notna().all():
                return parsed.to_numpy("M8[us]")
    dated = [text for text in texts[:1000] if _DATE.fullmatch(text)]
    if 2 * len(dated) <= len(texts[:1000]):
        return None
    tried = {each: _times(texts, each) for each in _guessed_formats(dated)}
    fitting = {each: parsed for each, parsed in tried.items() if parsed.notna().all()}
    if not fitting:
        best = min((parsed.isna() for parsed in tried.values()), key=np.sum, default=[True])
        raise InputError(
            f"{where} looks like dates, but cannot be read as such at {texts[int(np.argmax(best))]!r}; mend "
            "it, give date_format (such as '%d/%m/%y'), or keep the labels with date_format 'text'"
        )
    (first, times), *others = fitting.items()
    for other, rival in others:
        for at in np.flatnonzero(times != rival)[:1]:
            raise InputError(
                f"{where} has {texts[at]!r}, which may be {times[at]:%d %B %Y} or {rival[at]:%d %B %Y}; "
                f"give date_format as {first!r} or {other!r}"
            )
    return times.to_numpy("M8[us]")


def tidy_labels(texts: pa.Array) -> list[str]:
    labels = list(map(str.strip, texts.fill_null("").to_numpy(zero_copy_only=False)))
    return labels if all(map(str.isascii, labels)) else [spelled(label) or "" for label in labels]
