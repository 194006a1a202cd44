"""Explicit vectors for Numba, which LLVM lowers to AVX-512, AVX2 or NEON.

A `register` holds `WIDTH` 32-bit words. A `lanes` value spans `CHAINS` registers, which gives
the processor so many independent chains of work. Indices count 32-bit words from the start of a
contiguous array and are not checked.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, register_model

# Numba's target, not the host: NUMBA_CPU_NAME and NUMBA_CPU_FEATURES may narrow it.
_FEATURES = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
COUNTS_WORDS = "+avx512vpopcntdq" in _FEATURES  # Others count the bits of bytes more cheaply.

WIDTH = 16 if "+avx512bw" in _FEATURES else 8 if "+avx2" in _FEATURES else 4  # Words a register.
CHAINS = 2 if WIDTH == 8 else 4  # AVX2 has half as many registers.
LANES = CHAINS * WIDTH
RUN = 32  # Numbers that `within` tests at once.
HAS_TERNARY_LOGIC = WIDTH == 16

WORD = ir.IntType(32)
REGISTER = ir.VectorType(WORD, WIDTH)
VECTOR = ir.VectorType(WORD, LANES)


class _VectorType(types.Type):
    def __init__(self, words: int) -> None:
        self.words = words
        super().__init__(name=f"words{words}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, ir.VectorType(WORD, numba_type.words))


register, lanes = _VectorType(WIDTH), _VectorType(LANES)
two = types.UniTuple(lanes, 2)


def aligned(words: int) -> np.ndarray:
    """Uninitialised words that start on a cache line, so that no vector straddles two."""
    memory = np.empty(words + 16, np.uint32)
    return memory[-memory.ctypes.data % 64 // 4 :][:words]


def operation(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from Numba, with arrays passed as pointers."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(
                    signature.args[0], cgutils.unpack_tuple(builder, arguments[0]), strict=True
                )
            ]
            value = emit(builder, *values)
            if isinstance(value, tuple):
                return context.make_tuple(builder, signature.return_type, value)
            return context.get_dummy_value() if result is types.void else value

        def typed(_: Any, *kinds: Any) -> Any:
            return result(types.StarArgTuple.from_types(kinds)), lower

        return intrinsic(typed)

    return define


def address(builder: Any, array: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(array, [index]), kind.as_pointer())


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(WORD, len(order))(order))


def repeat(builder: Any, number: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(None), builder.trunc(number, kind.element), WORD(0))
    return shuffle(builder, first, first, [0] * kind.count)


@operation(lanes)
def load(builder: Any, array: Any, index: Any) -> Any:
    return builder.load(address(builder, array, index, VECTOR), align=4)


@operation(register)
def load_register(builder: Any, array: Any, index: Any) -> Any:
    return builder.load(address(builder, array, index, REGISTER), align=4)


@operation(types.void)
def store(builder: Any, array: Any, index: Any, value: Any) -> None:
    builder.store(value, address(builder, array, index, value.type), align=4)


@operation(lanes)
def splat(builder: Any, number: Any) -> Any:
    """The low 32 bits of a number, in every lane."""
    return repeat(builder, number, VECTOR)


and_ = operation(lanes)(ir.IRBuilder.and_)
xor = operation(lanes)(ir.IRBuilder.xor)
add = operation(lanes)(ir.IRBuilder.add)
subtract = operation(lanes)(ir.IRBuilder.sub)
multiply = operation(lanes)(ir.IRBuilder.mul)


@operation(lanes)
def greater(builder: Any, left: Any, right: Any) -> Any:
    """In each lane, the greater as signed numbers."""
    return builder.select(builder.icmp_signed(">", left, right), left, right)


@operation(lanes)
def wrap(builder: Any, numbers: Any, ends: Any, turn: Any) -> Any:
    """Take `turn` from the numbers that have reached their ends."""
    turned = builder.sub(numbers, repeat(builder, turn, VECTOR))
    return builder.select(builder.icmp_signed("<", numbers, ends), numbers, turned)


@operation(two)
def halves(builder: Any, words: Any) -> tuple[Any, Any]:
    """The low and the high 16 bits of each lane."""
    return builder.and_(words, VECTOR([0xFFFF] * LANES)), builder.lshr(words, VECTOR([16] * LANES))


@operation(types.uint64)
def at_least(builder: Any, left: Any, right: Any) -> Any:
    """One bit for each lane, set where `left >= right` as signed numbers."""
    bits = builder.bitcast(builder.icmp_signed(">=", left, right), ir.IntType(LANES))
    return builder.zext(bits, ir.IntType(64))


@operation(lanes)
def tally(builder: Any, running: Any, value: Any) -> Any:
    """Add the set bits of each lane to a running tally, which has room for 31 values."""
    size = 32 if COUNTS_WORDS else 8
    kind = ir.VectorType(ir.IntType(size), LANES * 32 // size)
    counts = call(builder, f"llvm.ctpop.v{kind.count}i{size}", kind, builder.bitcast(value, kind))
    return builder.add(running, builder.bitcast(counts, VECTOR))


@operation(lanes)
def total(builder: Any, running: Any) -> Any:
    """Read a tally as one number in each lane."""
    if not COUNTS_WORDS:
        for shift, low in (8, 0x00FF00FF), (16, 0x0000FFFF):
            halves = running, builder.lshr(running, VECTOR([shift] * LANES))
            running = builder.add(*(builder.and_(half, VECTOR([low] * LANES)) for half in halves))
    return running


def _prefetch(builder: Any, pointer: Any) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, WORD(0), WORD(3), WORD(1))


@operation(types.void)
def prefetch(builder: Any, array: Any, index: Any) -> None:
    """Start bringing a line into the cache. An index past the end is harmless."""
    _prefetch(builder, address(builder, array, index, ir.IntType(8)))


@operation(types.void)
def prefetch_address(builder: Any, number: Any) -> None:
    _prefetch(builder, builder.inttoptr(number, ir.IntType(8).as_pointer()))


@operation(types.int64)
def claim(builder: Any, counters: Any, index: Any) -> Any:
    """Return `counters[index]`, an int64, and increment it, atomically."""
    return builder.atomic_rmw("add", builder.gep(counters, [index]), ir.IntType(64)(1), "monotonic")


@operation(types.int64)
def lowest_bit(builder: Any, number: Any) -> Any:
    """The place of the lowest set bit of one 64-bit number."""
    return builder.cttz(number, ir.IntType(1)(0))


@operation(types.int64)
def count_bits(builder: Any, number: Any) -> Any:
    """The set bits of one 64-bit number."""
    return builder.ctpop(number)


@operation(types.int64)
def within(builder: Any, array: Any, index: Any, wanted: Any, radius: Any) -> Any:
    """One bit for each of `RUN` numbers, set if it is within `radius` bits of `wanted`."""
    number, kind = wanted.type, ir.VectorType(wanted.type, RUN)
    numbers = builder.load(address(builder, array, index, kind), align=number.width // 8)
    differing = builder.xor(numbers, repeat(builder, wanted, kind))
    counts = call(builder, f"llvm.ctpop.v{RUN}i{number.width}", kind, differing)
    near = builder.icmp_unsigned("<=", counts, repeat(builder, radius, kind))
    return builder.zext(builder.bitcast(near, ir.IntType(RUN)), ir.IntType(64))
