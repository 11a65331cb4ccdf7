"""An explicit SIMD vector type for Numba.

Numba's auto-vectoriser does not keep a tile of accumulators in registers. These intrinsics emit
LLVM vectors, which LLVM splits into as many registers as the host needs. Nothing checks bounds.

Call an intrinsic from `njit` code without its first argument, `typing`, which Numba supplies. Each
returns its signature and a function that emits the LLVM code.
"""

from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model


def _register_lanes() -> int:
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    return 16 if "+avx512f" in features else 8 if "+avx" in features else 4


LANES = _register_lanes()
"""The float32 values that one of the host's vector registers holds."""


def match_threads() -> int:
    """Give Numba's next parallel kernel torch's thread count, and return it."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    # Starting Numba's pool resets the OpenMP thread count that it shares with torch.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return threads


class Vector(types.Type):
    """The Numba type of `width` values of one dtype that are held in registers."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.width))


def _element(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    """A pointer to array.flat[index]."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _address(context: Any, builder: Any, array_type: Any, args: Any, vector: Vector) -> Any:
    pointer = context.get_value_type(vector).as_pointer()
    return builder.bitcast(_element(context, builder, array_type, *args[:2]), pointer)


def _splat(builder: Any, scalar: Any, width: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, width), ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    lane_zero = ir.Constant(ir.VectorType(ir.IntType(32), width), None)
    return builder.shuffle_vector(first, empty, lane_zero)


def _lanes(builder: Any, low: Any, high: Any, start: int, count: int) -> Any:
    """Some consecutive lanes of the two vectors joined."""
    positions = ir.Constant(ir.VectorType(ir.IntType(32), count), [*range(start, start + count)])
    return builder.shuffle_vector(low, high, positions)


def _multiply_add(builder: Any, vector: Vector, *operands: Any) -> Any:
    name = f"llvm.fmuladd.v{vector.width}f{vector.dtype.bitwidth}"
    kind = ir.FunctionType(operands[0].type, [operands[0].type] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, start: Any, width: Any) -> Any:
    """array.flat[start : start + width], for a contiguous array and a constant width."""
    vector = Vector(array.dtype, width.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args, vector), align=1)

    return vector(array, types.intp, width), emit


@intrinsic
def store(typing: Any, array: Any, start: Any, vector: Any) -> Any:
    """array.flat[start : start + width] = vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, array, args, vector), align=1)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Ask for array.flat[index] to be brought into the cache. It may lie past the end."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_element(context, builder, array, *args), cgutils.voidptr_t)
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, word(0), word(2), word(1)])  # To read, into L2, as data.
        return context.get_dummy_value()

    return types.none(array, types.intp), emit


@intrinsic
def add_scaled(typing: Any, total: Any, array: Any, index: Any, vector: Any) -> Any:
    """total + array.flat[index] × vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = builder.load(_element(context, builder, array, args[1], args[2]))
        factor = _splat(builder, scalar, total.width)
        return _multiply_add(builder, total, factor, args[3], args[0])

    return total(total, array, types.intp, vector), emit


@intrinsic
def add_outer(typing: Any, total: Any, array: Any, start: Any, stride: Any, vector: Any) -> Any:
    """`total` as rows of `vector`'s width. Row r gains array.flat[start + r × stride] × vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = []
        for row in range(total.width // vector.width):
            at = builder.add(args[2], builder.mul(args[3], args[3].type(row)))
            scalar = builder.load(_element(context, builder, array, args[1], at))
            factor = _splat(builder, scalar, vector.width)
            lane_values = _lanes(builder, args[0], args[0], row * vector.width, vector.width)
            rows.append(_multiply_add(builder, vector, factor, args[4], lane_values))
        while len(rows) > 1:
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [_lanes(builder, low, high, 0, 2 * low.type.count) for low, high in pairs]
        return rows[0]

    return total(total, array, types.intp, types.intp, vector), emit


@intrinsic
def times(typing: Any, left: Any, right: Any) -> Any:
    """Multiply two vectors lane by lane."""
    return left(left, left), lambda context, builder, signature, args: builder.fmul(*args)


@intrinsic
def lane_sum(typing: Any, values: Any) -> Any:
    """Sum a vector's lanes pairwise. Its width must be a power of two."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rest = args[0]
        while half := rest.type.count // 2:
            rest = builder.fadd(*(_lanes(builder, rest, rest, at, half) for at in (0, half)))
        return builder.extract_element(rest, ir.IntType(32)(0))

    return values.dtype(values), emit


@intrinsic
def where_positive(typing: Any, signs: Any, values: Any) -> Any:
    """`values` in the lanes where signs > 0, and 0 in the others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = ir.Constant(args[0].type, None)
        return builder.select(builder.fcmp_ordered(">", args[0], zero), args[1], zero)

    return values(signs, values), emit


@intrinsic
def lanes_above(typing: Any, values: Any, floors: Any) -> Any:
    """A bit for each lane in which `values` exceeds `floors`, a vector or a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floor = args[1] if isinstance(floors, Vector) else _splat(builder, args[1], values.width)
        mask = builder.bitcast(builder.fcmp_ordered(">", args[0], floor), ir.IntType(values.width))
        return builder.zext(mask, ir.IntType(64))

    return types.int64(values, floors), emit


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """The position of the lowest set bit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit


@intrinsic
def add_max(typing: Any, total: Any, scalar: Any, vector: Any) -> Any:
    """total + max(scalar, vector)."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left = _splat(builder, args[1], total.width)
        larger = builder.select(builder.fcmp_ordered(">", left, args[2]), left, args[2])
        return builder.fadd(args[0], larger)

    return total(total, total.dtype, vector), emit


@intrinsic
def add_where_greater(typing: Any, p: Any, q: Any, scalar: Any, left: Any, right: Any) -> Any:
    """Add the scalar to both p and q in the lanes where left > right."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.fcmp_ordered(">", args[3], args[4])
        term = _splat(builder, args[2], p.width)
        if LANES == 16:  # AVX-512 has masked adds; elsewhere one AND serves both sums.
            sums = [builder.select(mask, builder.fadd(total, term), total) for total in args[:2]]
        else:
            term = builder.select(mask, term, ir.Constant(term.type, None))
            sums = [builder.fadd(total, term) for total in args[:2]]
        return context.make_tuple(builder, signature.return_type, sums)

    return types.UniTuple(p, 2)(p, q, p.dtype, left, right), emit
