"""When two grids, or two units, are the same. Files that are joined and data given to a model share this."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

#: Grids are often computed in float32, whatever type they are stored in.
_COMPUTED = 4 * float(np.finfo(np.float32).eps)

_NO_UNIT = {"", "?", "n/a", "na", "none", "null", "unknown", "undefined", "unspecified"}
_PREFIXES = {"": "", "nano": "n", "micro": "u", "milli": "m", "centi": "c", "hecto": "h", "kilo": "k"}
_NAMES = {
    "m": "meter metre",
    "s": "second sec",
    "g": "gram",
    "l": "liter litre",
    "Pa": "pascal pa",
    "W": "watt",
    "J": "joule",
    "N": "newton",
    "V": "volt",
    "Hz": "hertz hz",
    "mol": "mole",
}
_OTHER_NAMES = {
    "K": "k kelvin",
    "degC": "c celsius centigrade",
    "degF": "f fahrenheit",
    "degree": "deg degree",
    "rad": "radian",
    "hPa": "mb mbar millibar",
    "um": "micron",
    "min": "minute",
    "h": "hr hour",
    "d": "day",
    "yr": "year",
    "%": "percent",
    "": "1 dimensionless unitless",
}
_SYMBOLS = {name: symbol for symbol, names in _OTHER_NAMES.items() for name in names.split()} | {
    prefix + name: short + symbol
    for symbol, names in _NAMES.items()
    for name in names.split()
    for prefix, short in _PREFIXES.items()
}
_TEMPERATURE = r"(?i)(?:deg(?:ree)?s?|°)[ _.]*(k|kelvin|c|celsius|centigrade|f|fahrenheit)\b"
_ANGLE = r"(?i)(?:deg(?:ree)?s?|°)[ _]*(?:north|east|n|e)\b|°"
_FACTOR = r"(/?)\s*(?:([^\W\d]+|%)(?:\^|\*\*)?([-+]?\d+)?|(\d[\d.]*(?:[eE^]?[-+]?\d+)?))"
_PLAIN = str.maketrans("µμ⁻¹²³", "uu-123")


def stated_unit(unit: Any) -> str | None:
    """None where the attribute is absent or a placeholder."""
    text = " ".join(str(unit).split())
    return None if text.lower() in _NO_UNIT and text != "nA" else text


def same_unit(one: Any, other: Any) -> bool:
    """Whether they spell one unit, as `K` and `kelvin` or `m/s` and `m s-1` do. No unit agrees with all."""
    one, other = stated_unit(one), stated_unit(other)
    if one is None or other is None or one == other:
        return True
    (powers, ratios), (other_powers, other_ratios) = _factors(one), _factors(other)
    return powers == other_powers and (ratios == other_ratios or not (ratios and other_ratios))


def _factors(unit: str) -> tuple[dict[str, int], set[str]]:
    """The power of each symbol, and those that cancel: a ratio of masses is not one of moles or volumes.

    Text that is no plain product is one symbol.
    """
    text = re.sub(_TEMPERATURE, r"\1", unit.translate(_PLAIN))
    text = re.sub(_ANGLE, "degree", text).replace(" per ", "/")
    if " since " in text or (text != "-" and re.sub(_FACTOR, "", text).strip(" .*·")):
        return {unit: 1}, set()
    powers: Counter[str] = Counter()
    for divides, word, power, number in re.findall(_FACTOR, text):
        powers[_symbol(word or number)] += int(power or 1) * (-1 if divides else 1)
    del powers[""]
    cancelled = {re.sub(r"^.(?=(g|m|mol)$)", "", symbol) for symbol, power in powers.items() if not power}
    return {symbol: power for symbol, power in powers.items() if power}, cancelled


def _symbol(word: str) -> str:
    name = word.lower()
    symbol = _SYMBOLS.get(name, _SYMBOLS.get(name.removesuffix("s") if len(name) > 3 else name, word))
    # Writers are careless of case, but it tells milli from mega.
    return symbol if symbol.startswith("M") and len(symbol) > 1 else symbol.lower()


def differences(grid: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Where two arrays of labels differ by more than rounding. Missing labels equal each other."""
    try:
        differ = np.asarray((grid != other) & ~(pd.isna(grid) & pd.isna(other)))
    except TypeError:
        return np.ones(grid.shape, bool)
    if not (_can_round(grid, other) and differ.any()):
        return differ
    return np.asarray(differ & ~_is_rounded(grid, ..., other))


def positions_in(grid: pd.Index, labels: pd.Index) -> np.ndarray:
    """Where each label is in a grid without repeats, to within rounding; -1 where it is not."""
    positions = grid.get_indexer(labels)
    if positions.min() >= 0 or not _can_round(known := grid.to_numpy(), asked := labels.to_numpy()):
        return positions
    order = np.argsort(known)
    ranked = known[order].astype(float)
    nearest = order[np.searchsorted((ranked[1:] + ranked[:-1]) / 2, asked)]
    return np.where((positions < 0) & _is_rounded(known, nearest, asked), nearest, positions)


def _can_round(one: np.ndarray, other: np.ndarray) -> bool:
    return {one.dtype.kind, other.dtype.kind} in ({"f"}, {"f", "i"}, {"f", "u"})


def _is_rounded(grid: np.ndarray, at: Any, other: np.ndarray) -> np.ndarray:
    """Whether rounding can make `other` of `grid[at]`. It moves a label far less than a step to the next."""
    coarsest = min(dtype for dtype in (grid.dtype, other.dtype) if dtype.kind == "f")
    values = grid.astype(float)
    largest = np.max(abs(values), where=np.isfinite(values), initial=0)
    own, steps, last_bit = values[at], _steps(values)[at], largest * float(np.finfo(coarsest).eps)
    # Whole numbers, such as the ids of stations, were not computed.
    computed = np.where((own == own.round()) & (other == other.round()), 0, largest * _COMPUTED)
    allowed = np.maximum(np.minimum(last_bit, steps / 4), np.minimum(computed, steps / 100))
    with np.errstate(invalid="ignore"):
        return abs(own - other) <= np.where(np.isfinite(steps) & (steps > 0), allowed, last_bit)


def _steps(values: np.ndarray) -> np.ndarray:
    """Each label's distance from its neighbours: by value along one dim, and by place along several."""
    if values.ndim > 1:
        slopes = [abs(np.gradient(values, axis=axis)) for axis, size in enumerate(values.shape) if size > 1]
        return np.fmax.reduce([np.zeros(values.shape), *slopes])
    distinct, codes = np.unique(values, return_inverse=True)
    gaps = np.diff(distinct, prepend=-np.inf, append=np.inf)
    return np.fmin(gaps[:-1], gaps[1:])[codes].reshape(values.shape)
