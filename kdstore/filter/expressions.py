"""A parsed `where` expression as calls on Arrow arrays. Nothing runs as code.

Logic has three values, as in SQL: a comparison with a missing value is unknown, and so is its negation.
"""

import datetime
import functools
import math
import re
import zoneinfo
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kdstore.common.arrow import from_numpy, from_strings, null_mask, numpy_dtype, raw_values
from kdstore.common.messages import show
from kdstore.common.options import clamp
from kdstore.errors import InputError
from kdstore.filter.parser import AllOf, AnyOf, Comparison, Constant, Members, Name, Not, Term, parse
from kdstore.filter.tokens import Number, refusal

Columns = Mapping[str, pa.Array]
Test = Callable[[Columns], pa.Array]

_FUNCTIONS = {"==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_MIRRORED = {"less": "greater", "less_equal": "greater_equal", "greater": "less", "greater_equal": "less_equal"}
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def without_nan(values: pa.Array) -> pa.Array:
    """Return `values` with each NaN as a missing value."""
    if pa.types.is_floating(values.type) and pc.any(is_nan := pc.is_nan(values)).as_py():
        return pc.if_else(is_nan, pa.nulls(len(values), values.type), values)
    return values


class Column(NamedTuple):
    name: str
    type: pa.DataType

    @property
    def kind(self) -> str:
        return "text" if self.type == pa.large_string() else "time" if pa.types.is_timestamp(self.type) else "number"

    @property
    def described(self) -> str:
        if self.kind == "time":
            return "times with a zone" if self.type.tz else "times without a zone"
        return "text" if self.kind == "text" else "numbers"

    def read(self, columns: Columns) -> pa.Array:
        values = without_nan(columns[self.name])
        return values.cast(pa.uint8()) if self.type == pa.bool_() else values


class Expression:
    """A parsed expression. `lookup` gives the column for a name in it, or raises.

    `term` is the part of it to test, if not all. `own` has the column for each name with @.
    """

    def __init__(
        self,
        text: str,
        lookup: Callable[[str], Column],
        term: Term | None = None,
        own: Mapping[str, Column] | None = None,
    ) -> None:
        self._text, self._lookup, self._own = text, lookup, own
        self.names: set[str] = set()
        self._test = self._condition(parse(text) if term is None else term)
        del self._lookup  # it holds the view, which caches this: a cycle would keep a closed file mapped

    def matches(self, columns: Columns) -> np.ndarray:
        """Return whether each row passes, given the columns in `names`."""
        result = self._test(columns)
        passed = pc.and_kleene(result, result.is_valid()) if result.null_count else result
        bits = np.frombuffer(passed.buffers()[1] or b"", np.uint8)
        return np.unpackbits(bits, count=passed.offset + len(passed), bitorder="little")[passed.offset :].view(bool)

    def _error(self, problem: str) -> InputError:
        return refusal(self._text, problem)

    def _column(self, name: Name) -> Column:
        if not name.is_own:
            column = self._lookup(name.name)
        elif self._own is not None:
            column = self._own[name.name]
        else:
            raise self._error(f"@{name.name} means a column of the queries, which this call can't use")
        self.names.add(column.name)
        return column

    def _condition(self, term: Term) -> Test:
        if isinstance(term, AllOf | AnyOf):
            join = pc.and_kleene if isinstance(term, AllOf) else pc.or_kleene
            return _joined(join, [self._condition(part) for part in term.terms])
        if isinstance(term, Not):
            return _negated(self._condition(term.term))
        if isinstance(term, Comparison):
            return self._comparison(term)
        if isinstance(term, Name) and (column := self._column(term)).type == pa.bool_():
            return lambda columns: columns[column.name]
        raise self._error(f"{_described(term)} is not a condition; compare a column with something")

    def _comparison(self, comparison: Comparison) -> Test:
        left, function, right = comparison.left, _FUNCTIONS[comparison.operator], comparison.right
        if isinstance(left, Constant):
            left, function, right = right, _MIRRORED.get(function, function), left
        if not isinstance(left, Name):
            raise self._error("each comparison needs a column on one side, and a list comes after its column")
        column = self._column(left)
        if isinstance(right, Constant):
            return _against_constant(column, function, self._constant(column, right))
        if isinstance(right, Members) and function in ("equal", "not_equal"):
            test = _membership(column, [self._constant(column, constant) for constant in right.constants])
            return test if function == "equal" else _negated(test)
        if not isinstance(right, Name):
            raise self._error(f"{comparison.operator} can't take {_described(right)}; give a column or a constant")
        other = self._column(right)
        if column.kind != other.kind or (column.kind == "time" and bool(column.type.tz) != bool(other.type.tz)):
            held = f"{column.described} and {other.described}"
            raise self._error(f"{show(column.name)} and {show(other.name)} hold different kinds of value: {held}")
        return functools.partial(_compare_columns, column, function, other)

    def _constant(self, column: Column, constant: Constant) -> str | Number:
        """Return a constant as the column would hold it. A time becomes an exact count of its ticks."""
        value, kind = constant.value, column.kind
        if isinstance(value, str) == (kind == "number"):
            needed = {"number": "a number", "text": "a string in quotes", "time": "a date in quotes"}[kind]
            raise self._error(f"{show(column.name)} must be compared with {needed}, not {_described(constant)}")
        return self._ticks(column, str(value)) if kind == "time" else value

    def _ticks(self, column: Column, value: str) -> Fraction:
        digits = re.search(r"[.,](\d+)", value)  # datetime would drop the nanoseconds
        try:
            moment, fraction = datetime.datetime.fromisoformat(value), Fraction(f"0.{digits[1]}" if digits else 0)
        except ValueError:
            raise self._error(f"{show(value)} is not a date like '2024-03-01' or '2024-03-01T12:30'") from None
        if moment.tzinfo and not column.type.tz:
            raise self._error(f"{show(value)} has a time zone, but {show(column.name)} has none")
        zone = moment.tzinfo or _time_zone(column.type.tz or "UTC")
        seconds = round(moment.replace(tzinfo=zone, microsecond=0).timestamp())
        return (seconds + fraction) * _TICKS_PER_SECOND[column.type.unit]


def _described(term: Term) -> str:
    if isinstance(term, Name):
        return show(term.name)
    if isinstance(term, Constant):
        return show(term.value) if isinstance(term.value, str) else f"the number {term.typed[:60]}"
    return "a list" if isinstance(term, Members) else "a condition"


def _time_zone(name: str) -> datetime.tzinfo | None:
    """Return an Arrow time zone. Arrow's own conversion may give pytz's, which `replace` sets to local mean time."""
    if name == "UTC":
        return datetime.UTC
    return datetime.datetime.strptime(name, "%z").tzinfo if name[0] in "+-" else zoneinfo.ZoneInfo(name)


def _joined(join: Callable[..., pa.Array], tests: list[Test]) -> Test:
    return lambda columns: functools.reduce(join, (test(columns) for test in tests))


def _negated(test: Test) -> Test:
    return lambda columns: pc.invert(test(columns))


def _compare_columns(left: Column, function: str, right: Column, columns: Columns) -> pa.Array:
    sides = [left.read(columns), right.read(columns)]
    if left.kind == "number" and left.type != right.type:
        return _compare_numbers(function, sides)
    try:
        return pc.call_function(function, sides)
    except pa.ArrowInvalid:  # a time that the finer unit can't hold, such as the year 9999 in nanoseconds
        return _compare_times(function, sides)


def _compare_times(function: str, sides: list[pa.Array]) -> pa.Array:
    """Compare whole ticks of the coarser unit, and where those tie, what is left over."""
    rates = [_TICKS_PER_SECOND[side.type.unit] for side in sides]
    wholes, rests = [], []
    for side, rate in zip(sides, rates, strict=True):
        whole, rest = np.divmod(raw_values(side).view(np.int64), rate // min(rates))
        wholes.append(from_numpy(whole, null_mask(side)))
        rests.append(from_numpy(rest))
    return pc.if_else(pc.equal(*wholes), pc.call_function(function, rests), pc.call_function(function, wholes))


def _compare_numbers(function: str, sides: list[pa.Array]) -> pa.Array:
    """Compare columns that may have no common type: as float64, and where that ties, by what it rounded off."""
    rounded = [side.cast(pa.float64(), safe=False) for side in sides]
    remainders = list(map(_rounded_off, sides, rounded, strict=True))
    return pc.if_else(pc.equal(*rounded), pc.call_function(function, remainders), pc.call_function(function, rounded))


def _rounded_off(values: pa.Array, rounded: pa.Array) -> pa.Array:
    if values.type not in (pa.int64(), pa.uint64()):
        return from_numpy(np.zeros(len(values)))
    # Without its low 11 bits, a 64-bit integer fits float64, so each step is exact.
    low = pc.bit_wise_and(values, from_numpy(np.array([2047], numpy_dtype(values.type)))[0])
    high = pc.subtract(values, low).cast(pa.float64(), safe=False)
    return pc.add(pc.subtract(high, rounded), low.cast(pa.float64()))


def _nearest_values(column: Column, constants: Sequence[Any]) -> tuple[pa.Array, Sequence[Any]]:
    """Return the closest values that the column's type has, in Arrow and in Python."""
    if column.kind == "text":
        return from_strings(constants), constants
    if pa.types.is_floating(column.type):
        with np.errstate(over="ignore"):
            floats = np.array([float(clamp(constant)) for constant in constants]).astype(numpy_dtype(column.type))
        # 0.1 means the column's own 0.1, as in numpy. Only an int, or what overflows, is taken exactly.
        return from_numpy(floats), [
            value if isinstance(constant, int) or math.isinf(value) else constant
            for value, constant in zip(floats.tolist(), constants, strict=True)
        ]
    dtype = np.dtype("u1" if column.type == pa.bool_() else "i8" if column.kind == "time" else numpy_dtype(column.type))
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    wholes = [round(min(max(constant, least), most)) for constant in constants]
    array = from_numpy(np.array(wholes, dtype))
    return array.view(column.type) if column.kind == "time" else array, wholes


def _against_constant(column: Column, function: str, constant: Any) -> Test:
    """Compare in the column's own type, so that no 64-bit integer is rounded on the way."""
    array, [value] = _nearest_values(column, [constant])
    if value != constant and function in ("equal", "not_equal"):
        unchanging = "not_equal" if function == "equal" else "equal"  # of a value with itself
        return lambda columns: pc.call_function(unchanging, [column.read(columns)] * 2)
    if value != constant:  # no value lies between the two, so only the strictness can change
        side = function.removesuffix("_equal")
        value_passes = value < constant if side == "less" else value > constant
        function = f"{side}_equal" if value_passes else side
    return lambda columns: pc.call_function(function, [column.read(columns), array[0]])


def _membership(column: Column, constants: list[Any]) -> Test:
    if pa.types.is_floating(column.type) and 0 in constants:  # Arrow's sets tell 0.0 from -0.0
        constants = [*constants, 0.0, -0.0]
    array, nearest = _nearest_values(column, constants)
    is_exact = np.array([value == constant for value, constant in zip(nearest, constants, strict=True)], bool)
    members = array.filter(from_numpy(is_exact))

    def test(columns: Columns) -> pa.Array:
        values = column.read(columns)
        is_member = pc.is_in(values, value_set=members)
        return pc.if_else(values.is_valid(), is_member, pa.nulls(len(values), pa.bool_()))

    return test
