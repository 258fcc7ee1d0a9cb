"""Times as coordinates: from the numbers of the CF conventions to dates, and which dims they run along."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import cftime
import numpy as np
import xarray as xr

_GREGORIAN = {"standard", "gregorian", "proleptic_gregorian"}
_MONTHS_IN = {"month": 1, "mon": 1, "year": 12, "yr": 12}
#: Twelfths of a year are written with few digits, and must not fall into the month before.
_WHOLE_MONTH = 0.01


class DateCoder(xr.coders.CFDatetimeCoder):
    """It also takes months, years and the year 0. Numbers that give no dates stay as they are."""

    def decode(self, variable: xr.Variable, name: Any = None) -> xr.Variable:
        attrs = dict(variable.attrs)
        unit, since, origin = " ".join(str(attrs.pop("units", "")).split()).partition(" since ")
        if not since or variable.dtype.kind not in "iuf":
            return variable
        numbers, calendar = variable.values, _calendar(attrs.pop("calendar", ""), origin)
        try:
            if months := _MONTHS_IN.get(unit.lower().removesuffix("s")):
                numbers, unit = _seconds_in(numbers.astype(float) * months, origin, calendar), "seconds"
            counting = {"units": f"{unit} since {origin}", "calendar": calendar}
            dates = super().decode(xr.Variable(variable.dims, numbers, counting), name).values
        except (ValueError, OverflowError, TypeError):
            return variable
        # cftime has no missing date, and gives the origin for one.
        is_wrong = dates.dtype == object and np.isnan(numbers).any()
        return variable if is_wrong else xr.Variable(variable.dims, dates, attrs)


def _calendar(declared: Any, origin: str) -> str:
    name = str(declared).strip().lower().replace("no_leap", "noleap") or "standard"
    if name in _GREGORIAN and re.match(r"0+-", origin):
        return "proleptic_gregorian"  # the one of them that has a year 0
    return re.sub(r"^(36[056])(_?days?)?$", r"\1_day", name)


def _seconds_in(months: np.ndarray, origin: str, calendar: str) -> np.ndarray:
    """Months are those of the calendar, as writers mean them, and a fraction is a share of its own month."""
    start = cftime.num2date(0, f"days since {origin}", calendar)

    def seconds_to(month: float) -> float:
        years, month = divmod(start.month - 1 + int(month), 12)
        if start.year + years < 1 and not start.has_year_zero:
            raise ValueError("CF has no such dates in this calendar")
        first = start.replace(year=start.year + years, month=month + 1, day=1)
        return (first.replace(day=min(start.day, first.daysinmonth)) - start).total_seconds()

    if np.allclose(months, months.round(), rtol=0, atol=_WHOLE_MONTH):
        months = months.round()
    ends = np.union1d(np.floor(months), np.ceil(months))
    return np.asarray(np.interp(months, ends, [seconds_to(month) for month in ends])).round()


def calendar_of(coordinate: xr.Variable) -> str | None:
    """That of dates which NumPy does not hold."""
    is_object = coordinate.dtype == object and coordinate.size
    return getattr(coordinate.values.flat[0], "calendar", None) if is_object else None


def is_dated(coordinate: xr.Variable) -> bool:
    is_counted = " since " in str(coordinate.attrs.get("units"))
    return coordinate.dtype.kind == "M" or is_counted or bool(calendar_of(coordinate))


def times_along(coords: Mapping[Any, xr.Variable], dim: Hashable) -> list[Hashable]:
    """The names of the coordinates that give a time for each index of `dim`."""
    return [name for name, each in coords.items() if each.dims == (dim,) and is_dated(each)]


def is_time(coords: Mapping[Any, xr.Variable], name: Hashable) -> bool:
    """Whether a dim or a coordinate is time. Dates beside a dim, as of samples, need its name to say so."""
    word = str(name).lower()
    is_own = name in coords and is_dated(coords[name])
    return is_own or word == "time" or ("time" in word and bool(times_along(coords, name)))


def in_one_calendar(coordinates: Sequence[xr.Variable]) -> Sequence[xr.Variable]:
    """Gregorian dates in one type. Each file has NumPy's if they lie from 1678 to 2262, or else cftime's."""
    calendars = [calendar_of(each) for each in coordinates]
    kinds = {calendar or each.dtype for calendar, each in zip(calendars, coordinates, strict=True)}
    if len(kinds) == 1 or not all(k in _GREGORIAN or getattr(k, "kind", None) == "M" for k in kinds):
        return coordinates
    if (calendar := next(filter(None, calendars), None)) is None:
        # NumPy would take the finest resolution, in which far dates wrap around.
        fine = np.result_type(*(each.dtype for each in coordinates))
        fits = all((each.values.astype(fine).astype(each.dtype) == each.values).all() for each in coordinates)
        return [each.to_base_variable().astype(fine if fits else "M8[us]") for each in coordinates]

    def converted(each: xr.Variable) -> xr.Variable:
        units = "microseconds since 1970-01-01"
        values = each.values.ravel()
        numbers = (
            cftime.date2num(values, units) if each.dtype == object else values.astype("M8[us]").view("i8")
        )
        return xr.Variable(
            each.dims, cftime.num2date(numbers, units, calendar).reshape(each.shape), each.attrs
        )

    return [
        each if own == calendar else converted(each) for each, own in zip(coordinates, calendars, strict=True)
    ]
