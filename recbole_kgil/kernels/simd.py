"""Tiles: small float32 matrices that numba kernels keep in vector registers.

numba's own vectoriser reloads and stores an accumulator for every edge, because it knows
neither the width nor that arrays do not overlap. A tile's shape is part of its type, so LLVM
emits straight vector code for whichever CPU it runs on.

`as_tiles` views an (n, a, b) array as n tiles. In a kernel, tiles add and multiply with NumPy's
broadcasting, and `store` sums over the axes that its destination lacks. An absent array (None)
loads as 1 and ignores stores, so one kernel serves every combination of operands.
"""

import math
import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any, TypeAlias

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_CACHE_LINE = 64
# Columns of a block of products, so that four to six rows fill the vector registers.
LANES = 64 if binding.get_host_cpu_features().get("avx512f") else 16

Node: TypeAlias = Any  # numba's types and LLVM's values carry no annotations


@cache
def _build_tile_dtype(rows: int, lanes: int) -> np.dtype:
    return np.dtype([("tile", np.float32, (rows, lanes))])


def view_as_tiles(array: np.ndarray) -> np.ndarray:
    """View a contiguous float32 array of shape (..., a, b) as tiles of shape (...)."""
    *outer, rows, lanes = array.shape
    return array.reshape(-1).view(_build_tile_dtype(rows, lanes)).reshape(outer)


class Tile(types.Type):
    def __init__(self, rows: int, lanes: int) -> None:
        self.rows, self.lanes = rows, lanes
        super().__init__(f"Tile({rows}, {lanes})")

    @property
    def vector(self) -> ir.VectorType:
        return ir.VectorType(_FLOAT, self.lanes)


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Node, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, tile.rows))


def _get_tile_type(array: Node) -> Tile:
    return Tile(1, 1) if array == types.none else Tile(*array.dtype.typeof("tile").shape)


def _fill_tile(builder: Node, tile: Tile, value: float) -> Node:
    return cgutils.pack_array(builder, [tile.vector([value] * tile.lanes)] * tile.rows)


def _get_address(context: Node, builder: Node, signature: Node, args: Node) -> Node:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [context.cast(builder, args[1], signature.args[1], types.intp)])


def _get_row_addresses(builder: Node, address: Node, tile: Tile) -> list[Node]:
    first = builder.bitcast(address, _FLOAT.as_pointer())
    rows = [builder.gep(first, [_INT(row * tile.lanes)]) for row in range(tile.rows)]
    return [builder.bitcast(row, tile.vector.as_pointer()) for row in rows]


def _broadcast_rows(builder: Node, value: Node, tile: Tile, to: Tile) -> list[Node]:
    rows = cgutils.unpack_tuple(builder, value, tile.rows)
    if tile.lanes != to.lanes:
        first_lane = ir.VectorType(_INT, to.lanes)([0] * to.lanes)
        rows = [builder.shuffle_vector(row, row, first_lane) for row in rows]
    return rows * (to.rows // tile.rows)


def _call_intrinsic(builder: Node, name: str, result: Node, *args: Node, **flags: Node) -> Node:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args, **flags)


def _sum_lanes(builder: Node, row: Node) -> Node:
    name = f"llvm.vector.reduce.fadd.v{row.type.count}f32"
    total = _call_intrinsic(builder, name, _FLOAT, _FLOAT(-0.0), row, fastmath=("reassoc",))
    return builder.insert_element(ir.VectorType(_FLOAT, 1)(None), total, _INT(0))


@intrinsic
def zeros(_: Node, array: Node) -> Node:
    """Return a tile of zeros with the tile shape of `array`."""
    tile = _get_tile_type(array)
    return tile(array), lambda context, builder, signature, args: _fill_tile(builder, tile, 0.0)


@intrinsic
def load(_: Node, array: Node, index: Node) -> Node:
    """array[index]"""
    tile = _get_tile_type(array)

    def generate_code(context: Node, builder: Node, signature: Node, args: Node) -> Node:
        if array == types.none:
            return _fill_tile(builder, tile, 1.0)
        rows = _get_row_addresses(builder, _get_address(context, builder, signature, args), tile)
        return cgutils.pack_array(builder, [builder.load(row, align=4) for row in rows])

    return tile(array, index), generate_code


def _build_store_intrinsic(accumulate: bool) -> Node:
    def store_tile(_: Node, array: Node, index: Node, value: Node) -> Node:
        tile = _get_tile_type(array)

        def generate_code(context: Node, builder: Node, signature: Node, args: Node) -> None:
            if array == types.none:
                return
            rows = cgutils.unpack_tuple(builder, args[2], value.rows)
            if tile.rows < value.rows:
                rows = [reduce(lambda a, b: builder.fadd(a, b, flags=["contract"]), rows)]
            if tile.lanes < value.lanes:
                rows = [_sum_lanes(builder, row) for row in rows]
            targets = _get_row_addresses(
                builder, _get_address(context, builder, signature, args), tile
            )
            for row, target in zip(rows, targets, strict=True):
                if accumulate:
                    row = builder.fadd(builder.load(target, align=4), row, flags=["contract"])
                builder.store(row, target, align=4)

        return types.void(array, index, value), generate_code

    return intrinsic(store_tile)


store = _build_store_intrinsic(accumulate=False)  # array[index] = value
add_to = _build_store_intrinsic(accumulate=True)  # array[index] += value


@intrinsic
def prefetch(_: Node, array: Node, index: Node) -> Node:
    """Prefetch array[index] into the cache."""

    def generate_code(context: Node, builder: Node, signature: Node, args: Node) -> None:
        if array == types.none:
            return
        start = builder.bitcast(_get_address(context, builder, signature, args), cgutils.voidptr_t)
        for offset in range(0, array.dtype.size, _CACHE_LINE):
            line = builder.gep(start, [_INT(offset)])
            _call_intrinsic(
                builder, "llvm.prefetch.p0", ir.VoidType(), line, _INT(0), _INT(3), _INT(1)
            )

    return types.void(array, index), generate_code


def _get_strided_addresses(
    context: Node, builder: Node, signature: Node, args: Node, tile: Tile
) -> list[Node]:
    first = _get_address(context, builder, signature, args)
    stride = context.cast(builder, args[2], signature.args[2], types.intp)
    rows = [builder.gep(first, [builder.mul(stride, stride.type(row))]) for row in range(tile.rows)]
    return [builder.bitcast(row, tile.vector.as_pointer()) for row in rows]


@intrinsic
def read(_: Node, floats: Node, start: Node, stride: Node, like: Node) -> Node:
    """Load a tile of the shape of `like` from `floats`; row r begins at start + r * stride."""
    tile = _get_tile_type(like)

    def generate_code(context: Node, builder: Node, signature: Node, args: Node) -> Node:
        rows = _get_strided_addresses(context, builder, signature, args, tile)
        return cgutils.pack_array(builder, [builder.load(row, align=4) for row in rows])

    return tile(floats, start, stride, like), generate_code


@intrinsic
def write(_: Node, floats: Node, start: Node, stride: Node, value: Node) -> Node:
    """Store a tile into `floats`, with the layout of `read`."""

    def generate_code(context: Node, builder: Node, signature: Node, args: Node) -> None:
        targets = _get_strided_addresses(context, builder, signature, args, value)
        for row, target in zip(cgutils.unpack_tuple(builder, args[3]), targets, strict=True):
            builder.store(row, target, align=4)

    return types.void(floats, start, stride, value), generate_code


@intrinsic
def exp(_: Node, tile: Node) -> Node:
    """Return e^x for |x| < 80, within a few ulps: a power of two times a Taylor polynomial."""

    def emit_exp(builder: Node, x: Node) -> Node:
        def splat_constant(value: float) -> Node:
            return tile.vector([value] * tile.lanes)

        def emit_fma(a: Node, b: Node, c: Node) -> Node:
            return _call_intrinsic(builder, f"llvm.fmuladd.v{tile.lanes}f32", tile.vector, a, b, c)

        # Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits; 127 is the bias.
        shift = 1.5 * 2**23 + 127
        shifted = emit_fma(x, splat_constant(1 / math.log(2)), splat_constant(shift))
        rest = emit_fma(
            builder.fsub(shifted, splat_constant(shift)), splat_constant(-math.log(2)), x
        )
        series = splat_constant(1 / math.factorial(6))
        for power in reversed(range(6)):
            series = emit_fma(series, rest, splat_constant(1 / math.factorial(power)))
        integers = ir.VectorType(_INT, tile.lanes)
        bits = builder.shl(builder.bitcast(shifted, integers), integers([23] * tile.lanes))
        return builder.fmul(series, builder.bitcast(bits, tile.vector))

    def generate_code(context: Node, builder: Node, signature: Node, args: Node) -> Node:
        rows = cgutils.unpack_tuple(builder, args[0])
        return cgutils.pack_array(builder, [emit_exp(builder, row) for row in rows])

    return tile(tile), generate_code


def _broadcast_types(a: Tile, b: Tile) -> Tile:
    return Tile(max(a.rows, b.rows), max(a.lanes, b.lanes))


def _pair_operand_rows(builder: Node, signature: Node, args: Node) -> Node:
    tile = _broadcast_types(*signature.args)
    sides = [
        _broadcast_rows(builder, *side, tile) for side in zip(args, signature.args, strict=True)
    ]
    return zip(*sides, strict=True)


@intrinsic
def any_above(_: Node, a: Node, b: Node) -> Node:
    """Return whether any element of a is above b's, or is NaN."""

    def generate_code(context: Node, builder: Node, signature: Node, args: Node) -> Node:
        pairs = _pair_operand_rows(builder, signature, args)
        above = reduce(builder.or_, [builder.fcmp_unordered(">", *pair) for pair in pairs])
        return _call_intrinsic(
            builder, f"llvm.vector.reduce.or.v{above.type.count}i1", ir.IntType(1), above
        )

    return types.boolean(a, b), generate_code


@intrinsic
def maximum(_: Node, a: Node, b: Node) -> Node:
    """Return the elementwise maximum. A NaN in `a` propagates."""

    def generate_code(context: Node, builder: Node, signature: Node, args: Node) -> Node:
        pairs = _pair_operand_rows(builder, signature, args)
        rows = [builder.select(builder.fcmp_ordered("<", x, y), y, x) for x, y in pairs]
        return cgutils.pack_array(builder, rows)

    return _broadcast_types(a, b)(a, b), generate_code


def _overload_operator(operation: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply_operator(_: Node, a: Node, b: Node) -> Node:
        def generate_code(context: Node, builder: Node, signature: Node, args: Node) -> Node:
            emit = getattr(builder, instruction)
            pairs = _pair_operand_rows(builder, signature, args)
            return cgutils.pack_array(builder, [emit(*pair, flags=["contract"]) for pair in pairs])

        return _broadcast_types(a, b)(a, b), generate_code

    @overload(operation, inline="always")
    def select_implementation(a, b):  # type: ignore[no-untyped-def]  # numba compares the two signatures
        if isinstance(a, Tile) and isinstance(b, Tile):
            return lambda a, b: apply_operator(a, b)
        return None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.mul, "fmul")


@intrinsic
def lookup(_: Node, table: Node, index: Node) -> Node:
    """Return table[index] without a bounds check, or `index` if `table` is None."""

    def generate_code(context: Node, builder: Node, signature: Node, args: Node) -> Node:
        if table == types.none:
            return context.cast(builder, args[1], index, types.intp)
        value = builder.load(_get_address(context, builder, signature, args))
        return context.cast(builder, value, table.dtype, types.intp)

    return types.intp(table, index), generate_code
