"""Fixed-length vectors for kernels. LLVM lowers them to whatever the processor has.

Arithmetic and comparisons work lane by lane, and a scalar beside a vector is repeated in every lane.
A comparison gives a vector of booleans, and is false where either side is NaN.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from kdstore.kernels.toolchain.memory import INT32, Typed, call, primitive

Lanes = Any  # a vector, inside a kernel
INT64 = ir.IntType(64)


class Vector(types.Type):
    def __init__(self, element: Any, width: int) -> None:
        self.element, self.width = element, width
        super().__init__(name=f"{element}x{width}")

    @property
    def code(self) -> Any:
        """The LLVM type."""
        floats = {types.float64: ir.DoubleType(), types.float32: ir.FloatType()}
        size = 1 if self.element == types.boolean else self.element.bitwidth
        return ir.VectorType(floats.get(self.element, ir.IntType(size)), self.width)

    @property
    def suffix(self) -> str:
        """The type as it is spelt in the names of LLVM's built-in functions."""
        return f"v{self.width}{self.code.element.intrinsic_name}"


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.code)


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    chosen = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(chosen))(chosen))


def _widen(builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    """Return `value` as `vector`, repeating it if it is a scalar."""
    if isinstance(kind, Vector):
        return value
    scalar = builder.context.cast(builder, value, kind, vector.element)
    seed = builder.insert_element(vector.code(None), scalar, INT32(0))
    return emit_shuffle(builder, seed, seed, [0] * vector.width)


def _vector_among(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), None)


def _compare(builder: Any, symbol: str, left: Any, right: Any) -> Any:
    is_integer = isinstance(left.type.element, ir.IntType)
    return (builder.icmp_signed if is_integer else builder.fcmp_ordered)(symbol, left, right)


def emit_pick(builder: Any, symbol: str, left: Any, right: Any) -> Any:
    return builder.select(_compare(builder, symbol, left, right), left, right)


def _define_operator(function: Any, emit: Callable[..., Any], *, compares: bool = False) -> None:
    @type_callable(function)
    def typing(_: Any) -> Any:
        def result(left: Any, right: Any) -> Any:
            vector = _vector_among(left, right)
            return Vector(types.boolean, vector.width) if vector and compares else vector

        return result

    @lower_builtin(function, Vector, Vector)
    @lower_builtin(function, Vector, types.Number)
    @lower_builtin(function, types.Number, Vector)
    def lowering(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.context, vector = context, _vector_among(*signature.args)
        return emit(builder, *[_widen(builder, *pair, vector) for pair in zip(values, signature.args, strict=True)])


def _arithmetic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        prefix = "" if isinstance(left.type.element, ir.IntType) else "f"
        return getattr(builder, prefix + name)(left, right)

    return emit


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: _compare(builder, symbol, left, right)


for _function, _name in {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.truediv: "div",
    operator.and_: "and_",
    operator.or_: "or_",
    operator.lshift: "shl",
    operator.rshift: "ashr",
}.items():
    _define_operator(_function, _arithmetic(_name))
for _function, _name in {
    operator.lt: "<",
    operator.le: "<=",
    operator.eq: "==",
    operator.ge: ">=",
    operator.gt: ">",
}.items():
    _define_operator(_function, _comparison(_name), compares=True)


def _choice(symbol: str, left: Any, right: Any) -> Typed:
    vector = _vector_among(left, right)
    return vector, lambda builder, a, b: emit_pick(
        builder, symbol, _widen(builder, a, left, vector), _widen(builder, b, right, vector)
    )


@primitive
def minimum(_: Any, left: Any, right: Any) -> Typed:
    """Return the smaller in each lane, or `right` where either is NaN."""
    return _choice("<", left, right)


@primitive
def maximum(_: Any, left: Any, right: Any) -> Typed:
    """Return the larger in each lane, or `right` where either is NaN."""
    return _choice(">", left, right)


@primitive
def where(_: Any, condition: Any, yes: Any, no: Any) -> Typed:
    """Choose lane by lane. At least one of `yes` and `no` is a vector."""
    vector = _vector_among(yes, no)
    return vector, lambda builder, chosen, a, b: builder.select(
        chosen, _widen(builder, a, yes, vector), _widen(builder, b, no, vector)
    )


def _builtin(name: str, vector: Vector) -> Typed:
    return vector, lambda builder, *values: call(builder, f"llvm.{name}.{vector.suffix}", vector.code, *values)


@primitive
def absolute(_: Any, vector: Any) -> Typed:
    return _builtin("fabs", vector)


@primitive
def square_root(_: Any, vector: Any) -> Typed:
    return _builtin("sqrt", vector)


@primitive
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Typed:
    """Return `left * right + addend`, rounded once or twice as suits the processor. Not for exact distances."""
    return _builtin("fmuladd", left)


@primitive
def reinterpret(_: Any, vector: Any, element: Any) -> Typed:
    """Return the same bits as lanes of another type of the same size."""
    result = Vector(element.dtype, vector.width)
    return result, lambda builder, value, _: builder.bitcast(value, result.code)


@primitive
def repeat(_: Any, scalar: Any, width: Any) -> Typed | None:
    """Return `width` copies, a constant."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    vector = Vector(types.unliteral(scalar), width.literal_value)
    return vector, lambda builder, value, _: _widen(builder, value, scalar, vector)


@primitive
def lane_numbers(_: Any, width: Any) -> Typed | None:
    """Return 0, 1, 2, ... up to `width`, a constant."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    vector = Vector(types.int64, width.literal_value)
    return vector, lambda *_: vector.code(list(range(vector.width)))


@primitive
def pick(_: Any, table: Any, positions: Any) -> Typed:
    """Return `table[position]` for each lane."""
    result = Vector(table.dtype, positions.width)

    def emit(builder: Any, table: Any, positions: Any) -> Any:
        values = result.code(None)
        for lane in map(INT32, range(result.width)):
            place = builder.gep(table, [builder.zext(builder.extract_element(positions, lane), INT64)])
            values = builder.insert_element(values, builder.load(place, typ=result.code.element), lane)
        return values

    return result, emit


def _loading(pointer: Any, width: Any, conversions: dict[Any, tuple[Any, str]]) -> Typed | None:
    if not isinstance(width, types.IntegerLiteral):
        return None
    stored = Vector(pointer.dtype, width.literal_value)
    element, conversion = conversions.get(pointer.dtype, (pointer.dtype, "bitcast"))
    result = Vector(element, stored.width)

    def emit(builder: Any, pointer: Any, offset: Any, _: Any) -> Any:
        address = builder.bitcast(builder.gep(pointer, [offset]), stored.code.as_pointer())
        return getattr(builder, conversion)(builder.load(address, align=1, typ=stored.code), result.code)

    return result, emit


@primitive
def load(_: Any, pointer: Any, offset: Any, width: Any) -> Typed | None:
    """Return `width` elements, a constant. float32 widens to float64, and uint32 to int64."""
    return _loading(pointer, width, {types.float32: (types.float64, "fpext"), types.uint32: (types.int64, "zext")})


@primitive
def load_narrow(_: Any, pointer: Any, offset: Any, width: Any) -> Typed | None:
    """Like `load`, but nothing widens."""
    return _loading(pointer, width, {})


@primitive
def load_like(_: Any, pointer: Any, offset: Any, model: Any) -> Typed | None:
    """Like `load_narrow`, with as many elements as the vector `model` has."""
    return _loading(pointer, types.literal(model.width), {})


@primitive
def narrow(_: Any, vector: Any) -> Typed:
    """Round to float32."""
    result = Vector(types.float32, vector.width)
    return result, lambda builder, value: builder.fptrunc(value, result.code)


def emit_store(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [offset]), value.type.as_pointer()), align=1)


@primitive
def store(_: Any, pointer: Any, offset: Any, vector: Any) -> Typed | None:
    return (types.void, emit_store) if pointer.dtype == vector.element else None


@primitive
def store_some(_: Any, pointer: Any, offset: Any, vector: Any, mask: Any) -> Typed | None:
    """Store the lanes whose bit is set in `mask`, and leave the memory under the others alone."""

    def emit(builder: Any, pointer: Any, offset: Any, value: Any, mask: Any) -> None:
        chosen, place = emit_booleans(builder, mask, vector.width), builder.gep(pointer, [offset])
        call(builder, f"llvm.masked.store.{vector.suffix}.p0", ir.VoidType(), value, place, INT32(1), chosen)

    return (types.void, emit) if pointer.dtype == vector.element else None


@primitive
def bits(_: Any, condition: Any) -> Typed:
    """Return booleans as an int, with lane 0 in the lowest bit."""
    return types.int64, lambda builder, value: builder.zext(builder.bitcast(value, ir.IntType(condition.width)), INT64)


@primitive
def keep(_: Any, vector: Any, mask: Any, filler: Any) -> Typed:
    """Return `vector` in the lanes whose bit is set in `mask`, and `filler` in the rest."""

    def emit(builder: Any, value: Any, mask: Any, other: Any) -> Any:
        return builder.select(emit_booleans(builder, mask, vector.width), value, _widen(builder, other, filler, vector))

    return vector, emit


def emit_booleans(builder: Any, mask: Any, width: int) -> Any:
    return builder.bitcast(builder.trunc(mask, ir.IntType(width)), Vector(types.boolean, width).code)


@primitive
def shift_in(_: Any, scalar: Any, vector: Any) -> Typed:
    """Return `scalar`, followed by all but the last lane of `vector`."""
    lanes = [vector.width, *range(vector.width - 1)]
    return vector, lambda builder, first, value: emit_shuffle(
        builder, value, _widen(builder, first, scalar, vector), lanes
    )


def _halved(builder: Any, value: Any, width: int, combine: Callable[..., Any]) -> Any:
    """Combine a vector's two halves, again and again, until it has `width` lanes."""
    while (half := value.type.count // 2) >= width:
        value = combine(*(emit_shuffle(builder, value, value, range(start, start + half)) for start in (0, half)))
    return value


def _reduction(symbol: str, vector: Vector) -> Typed:
    def emit(builder: Any, value: Any) -> Any:
        combine = builder.fadd if symbol == "+" else functools.partial(emit_pick, builder, symbol)
        return builder.extract_element(_halved(builder, value, 1, combine), INT32(0))

    return vector.element, emit


@primitive
def smallest(_: Any, vector: Any) -> Typed:
    """Return the smallest lane. None may be NaN."""
    return _reduction("<", vector)


@primitive
def largest(_: Any, vector: Any) -> Typed:
    """Return the largest lane. None may be NaN."""
    return _reduction(">", vector)


@primitive
def total(_: Any, vector: Any) -> Typed:
    """Return the sum of some floats."""
    return _reduction("+", vector)


@primitive
def eight_sums(_: Any, vector: Any) -> Typed:
    """Add up some floats part of the way, into eight lanes."""
    return Vector(vector.element, 8), lambda builder, value: _halved(builder, value, 8, builder.fadd)
