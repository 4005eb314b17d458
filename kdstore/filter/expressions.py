"""`where` expressions. Python's parser reads them, and a few kinds of node become Arrow calls. Nothing runs as code.

Logic has three values, as in SQL: a comparison with a missing value is unknown, and so is its negation.
"""

import ast
import datetime
import functools
import io
import math
import re
import tokenize
import warnings
import zoneinfo
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kdstore.common.arrow import from_numpy, from_strings, numpy_dtype
from kdstore.common.messages import show
from kdstore.common.options import clamp
from kdstore.errors import InputError, KDStoreError

MAX_LENGTH = 1_000_000
Columns = Mapping[str, pa.Array]
Test = Callable[[Columns], pa.Array]

_COMPARISONS = {
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_MIRRORED = {"less": "greater", "less_equal": "greater_equal", "greater": "less", "greater_equal": "less_equal"}
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_STRING_OR_BACKTICKS = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|`([^`]*)`""")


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

    def read(self, columns: Columns) -> pa.Array:
        values = without_nan(columns[self.name])
        return values.cast(pa.uint8()) if self.type == pa.bool_() else values


class Expression:
    """A parsed expression. `lookup` gives the column for a name in it, or raises."""

    def __init__(self, text: str, lookup: Callable[[str], Column]) -> None:
        self._text, self._lookup = text, lookup
        self._quoted: dict[str, str] = {}
        self.names: set[str] = set()
        if len(text) > MAX_LENGTH:
            raise self._error(f"it is over {MAX_LENGTH:,} characters long; pass a bool array instead")
        try:
            with warnings.catch_warnings(action="ignore"):
                self._test = self._condition(ast.parse(self._as_python(text), mode="eval").body)
        except (SyntaxError, tokenize.TokenError) as error:
            raise self._error(f"{error.args[0]}; compare with ==, and put odd names in `backticks`") from None
        except (RecursionError, MemoryError):
            raise self._error("it is nested too deeply") from None
        except KDStoreError:
            raise
        except ValueError as error:  # a lone surrogate, or an int too long to print
            raise self._error(str(error)) from None
        del self._lookup  # it holds the view, which caches this: a cycle would keep a closed file mapped

    def matches(self, columns: Columns) -> np.ndarray:
        """Return whether each row passes, given the columns in `names`."""
        result = self._test(columns)
        passed = pc.and_kleene(result, result.is_valid()) if result.null_count else result
        bits = np.frombuffer(passed.buffers()[1] or b"", np.uint8)
        return np.unpackbits(bits, count=passed.offset + len(passed), bitorder="little")[passed.offset :].view(bool)

    def _error(self, problem: str) -> InputError:
        return InputError(f"can't use where={show(self._text)}: {problem}")

    def _as_python(self, text: str) -> str:
        """Replace backticked names, and give &, | and ~ the precedence of and, or and not, as pandas does."""

        def name_for(match: re.Match[str]) -> str:
            if match[1]:
                return match[1]
            self._quoted[name := f"_backticked_{len(self._quoted)}_"] = match[2]
            return f" {name} "

        tokens = tokenize.generate_tokens(io.StringIO(f"({_STRING_OR_BACKTICKS.sub(name_for, text)})").readline)
        return " ".join({"&": "and", "|": "or", "~": "not"}.get(token.string, token.string) for token in tokens)

    def _condition(self, node: ast.expr) -> Test:
        if isinstance(node, ast.BoolOp):
            join = pc.and_kleene if isinstance(node.op, ast.And) else pc.or_kleene
            return _joined(join, [self._condition(value) for value in node.values])
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return _negated(self._condition(node.operand))
        if isinstance(node, ast.Compare):
            operands = [self._operand(operand) for operand in [node.left, *node.comparators]]
            return _joined(pc.and_kleene, list(map(self._comparison, operands, node.ops, operands[1:])))
        operand = self._operand(node)
        if not isinstance(operand, Column) or operand.type != pa.bool_():
            raise self._error(f"{show(ast.unparse(node))} is not a condition; compare a column with something")
        return lambda columns: columns[operand.name]

    def _operand(self, node: ast.expr) -> Any:
        """Return a `Column`, a constant, or a list of constants."""
        if isinstance(node, ast.Name) and node.id == "inf":
            return math.inf
        if isinstance(node, ast.Name):
            column = self._lookup(self._quoted.get(node.id, node.id))
            self.names.add(column.name)
            return column
        if isinstance(node, ast.Constant) and isinstance(node.value, int | float | str):
            return node.value
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return [self._operand(item) for item in node.elts]
        is_signed = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd)
        if (
            is_signed
            and isinstance(node, ast.UnaryOp)
            and isinstance(value := self._operand(node.operand), int | float)
        ):
            return -value if isinstance(node.op, ast.USub) else value
        raise self._error(f"{show(ast.unparse(node))} is not a column, a number, a string or a list")

    def _comparison(self, left: Any, operator: ast.cmpop, right: Any) -> Test:
        if (
            isinstance(left, Column)
            and isinstance(right, list)
            and type(operator) in (ast.In, ast.NotIn, ast.Eq, ast.NotEq)
        ):
            test = _membership(left, [self._constant(left, value) for value in right])
            return test if isinstance(operator, ast.In | ast.Eq) else _negated(test)
        function = _COMPARISONS.get(type(operator))
        if function is None:
            raise self._error("use ==, !=, <, <=, >, >=, or a column followed by in and a list")
        if isinstance(left, Column) and isinstance(right, Column):
            if left.kind != right.kind or (left.kind == "time" and (left.type.tz is None) != (right.type.tz is None)):
                raise self._error(f"{show(left.name)} and {show(right.name)} hold different kinds of value")
            return functools.partial(self._compare_columns, left, function, right)
        if isinstance(right, Column):
            left, function, right = right, _MIRRORED.get(function, function), left
        if not isinstance(left, Column):
            raise self._error("each comparison needs a column on one side")
        return _against_constant(left, function, self._constant(left, right))

    def _compare_columns(self, left: Column, function: str, right: Column, columns: Columns) -> pa.Array:
        sides = [left.read(columns), right.read(columns)]
        if left.kind == "number" and left.type != right.type:
            return _compare_numbers(function, sides)
        try:
            return pc.call_function(function, sides)
        except pa.ArrowInvalid as error:
            raise self._error(f"{show(left.name)} and {show(right.name)} can't be compared exactly ({error})") from None

    def _constant(self, column: Column, value: Any) -> Any:
        """Return a constant as the column would hold it. A time becomes an exact count of its ticks."""
        if not isinstance(value, int | float if column.kind == "number" else str):
            needed = {"number": "a number", "text": "a string in quotes", "time": "a date in quotes"}[column.kind]
            raise self._error(f"{show(column.name)} must be compared with {needed}, not {show(value)}")
        if column.kind != "time":
            return value
        try:
            moment = datetime.datetime.fromisoformat(str(value))
        except ValueError:
            raise self._error(f"{show(value)} is not a date like '2024-03-01' or '2024-03-01T12:30'") from None
        if moment.tzinfo and not column.type.tz:
            raise self._error(f"{show(value)} has a time zone, but {show(column.name)} has none")
        zone = moment.tzinfo or _time_zone(column.type.tz or "UTC")
        seconds = round(moment.replace(tzinfo=zone, microsecond=0).timestamp())
        digits = re.search(r"[.,](\d+)", str(value))  # datetime would drop the nanoseconds
        return (seconds + Fraction(f"0.{digits[1] if digits else 0}")) * _TICKS_PER_SECOND[column.type.unit]


def _time_zone(name: str) -> datetime.tzinfo | None:
    """Return an Arrow time zone. Arrow's own conversion may give pytz's, which `replace` sets to local mean time."""
    if name == "UTC":
        return datetime.UTC
    return datetime.datetime.strptime(name, "%z").tzinfo if name[0] in "+-" else zoneinfo.ZoneInfo(name)


def _joined(join: Callable[..., pa.Array], tests: list[Test]) -> Test:
    return lambda columns: functools.reduce(join, (test(columns) for test in tests))


def _negated(test: Test) -> Test:
    return lambda columns: pc.invert(test(columns))


def _compare_numbers(function: str, sides: list[pa.Array]) -> pa.Array:
    """Compare columns that may have no common type: as float64, and where that ties, by what it rounded off."""
    rounded = [side.cast(pa.float64(), safe=False) for side in sides]
    remainders = list(map(_rounded_off, sides, rounded))
    return pc.if_else(pc.equal(*rounded), pc.call_function(function, remainders), pc.call_function(function, rounded))


def _rounded_off(values: pa.Array, rounded: pa.Array) -> pa.Array:
    if values.type not in (pa.int64(), pa.uint64()):
        return from_numpy(np.zeros(len(values)))
    # Without its low 11 bits, a 64-bit integer fits float64, so each step is exact.
    low = pc.bit_wise_and(values, from_numpy(np.array([2047], numpy_dtype(values.type)))[0])
    high = pc.subtract(values, low).cast(pa.float64(), safe=False)
    return pc.add(pc.subtract(high, rounded), low.cast(pa.float64()))


def _nearest_value(column: Column, constant: Any) -> tuple[pa.Array, Any]:
    """Return the closest value that the column's type has, in Arrow and in Python."""
    if column.kind == "text":
        return from_strings([constant]), constant
    if pa.types.is_floating(column.type):
        with np.errstate(over="ignore"):
            value = np.array([clamp(constant)], numpy_dtype(column.type))
        # 0.1 means the column's own 0.1, as in numpy. Only an int, or what overflows, is taken exactly.
        return from_numpy(value), value.item() if isinstance(constant, int) or np.isinf(value[0]) else constant
    dtype = np.dtype("u1" if column.type == pa.bool_() else "i8" if column.kind == "time" else numpy_dtype(column.type))
    whole = round(min(max(constant, np.iinfo(dtype).min), np.iinfo(dtype).max))
    array = from_numpy(np.array([whole], dtype))
    return array.view(column.type) if column.kind == "time" else array, whole


def _against_constant(column: Column, function: str, constant: Any) -> Test:
    """Compare in the column's own type, so that no 64-bit integer is rounded on the way."""
    array, value = _nearest_value(column, constant)
    if value != constant and function in ("equal", "not_equal"):
        unchanging = "not_equal" if function == "equal" else "equal"  # of a value with itself
        return lambda columns: pc.call_function(unchanging, [column.read(columns)] * 2)
    if value != constant:  # no value lies between the two, so only the strictness can change
        side = function.removesuffix("_equal")
        function = side + "_equal" * ((value < constant) == (side == "less"))
    return lambda columns: pc.call_function(function, [column.read(columns), array[0]])


def _membership(column: Column, constants: list[Any]) -> Test:
    nearest = [(*_nearest_value(column, constant), constant) for constant in constants]
    members = [array for array, value, constant in nearest if value == constant]
    if pa.types.is_floating(column.type) and 0 in constants:  # Arrow's sets tell 0.0 from -0.0
        members.append(from_numpy(np.array([0.0, -0.0], numpy_dtype(column.type))))

    def test(columns: Columns) -> pa.Array:
        values = column.read(columns)
        is_member = pc.is_in(values, value_set=pa.concat_arrays([values[:0], *members]))
        return pc.if_else(values.is_valid(), is_member, pa.nulls(len(values), pa.bool_()))

    return test
