"""Vector operations on bit slices, where each bit of a register belongs to another template."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import binding, ir
from numba import types

from gpusearch.backends.cpu.lanes import (
    CHAINS,
    HAS_TERNARY_LOGIC,
    REGISTER,
    VECTOR,
    WIDTH,
    address,
    operation,
    repeat,
    shuffle,
    two,
)

binding.initialize_native_asmparser()  # For `_ternary`, also when it comes from the cache.


@operation(types.void)
def transpose_words(
    builder: Any, source: Any, starts: Any, word: Any, target: Any, at: Any, stride: Any
) -> None:
    """Transpose `WIDTH` words of `WIDTH` rows, which begin at `source[starts[i] + word]`.

    Word `j` of all the rows goes to `target[at + j * stride]`.
    """
    rows = []
    for row in range(WIDTH):
        start = builder.add(builder.load(builder.gep(starts, [at.type(row)])), word)
        rows.append(_load(builder, source, start))
    # Each stage is one instruction a register: interleave words, then pairs of words, within every
    # four; then deal out the fours. `held` follows the word that each lane ends up with.
    fours = range(0, WIDTH, 4)
    stages = [
        ([four + lane for four in fours for lane in (0, WIDTH, 1, WIDTH + 1)], 2),
        ([four + lane for four in fours for lane in (0, 1, WIDTH, WIDTH + 1)], 2),
        *[([lane for lane in range(2 * WIDTH) if not lane & 4], 4)] * (WIDTH.bit_length() - 3),
    ]
    held = [list(range(WIDTH))] * WIDTH
    for stage, (low, gap) in enumerate(stages):
        for row in (row for row in range(WIDTH) if not row >> stage & 1):
            other = row + (1 << stage)
            pair, words = (rows[row], rows[other]), held[row] + held[other]
            for index, order in (row, low), (other, [lane + gap for lane in low]):
                rows[index] = shuffle(builder, *pair, order)
                held[index] = [words[lane] for lane in order]
    for words, value in zip(held, rows, strict=True):
        index = builder.add(at, builder.mul(stride, stride.type(words[0])))
        builder.store(value, address(builder, target, index, REGISTER), align=4)


@operation(types.void)
def slice_bits(
    builder: Any, source: Any, at: Any, select: Any, flip: Any, target: Any, places: Any
) -> None:
    """Transpose, in every lane, the 32 x 32 bits of `(source[at + i] ^ flip) & source[select + i]`.

    Here `i` steps through 32 registers. Bit `b` of them all goes to `target[places[b]]`.
    """

    def row(number: int) -> Any:
        starts = (builder.add(first, first.type(number * WIDTH)) for first in (at, select))
        bits, selected = (_load(builder, source, start) for start in starts)
        return builder.and_(builder.xor(bits, repeat(builder, flip, REGISTER)), selected)

    for bit, value in _transposed(builder, row):
        place = builder.sext(builder.load(builder.gep(places, [at.type(bit)])), at.type)
        builder.store(value, address(builder, target, place, REGISTER), align=4)


@operation(types.void)
def join_bits(builder: Any, source: Any, at: Any, stride: Any, target: Any, to: Any) -> None:
    """Make words of 32 slices that lie `stride` apart: `32 * WIDTH` of them, from `target[to]`."""

    def row(number: int) -> Any:
        return _load(builder, source, builder.add(at, builder.mul(stride, at.type(number))))

    for bit, value in _transposed(builder, row):
        place = builder.add(to, to.type(bit * WIDTH))
        builder.store(value, address(builder, target, place, REGISTER), align=4)


def _transposed(builder: Any, row: Callable[[int], Any]) -> Iterator[tuple[int, Any]]:
    """Yield, for each bit of 32 registers, the register that has that bit of them all."""

    def swap(rows: dict[int, Any], size: int) -> None:
        """Exchange the off-diagonal blocks of every 2 x 2 arrangement of blocks of this size."""
        low = REGISTER([sum(1 << bit for bit in range(32) if not bit & size)] * WIDTH)
        distance = REGISTER([size] * WIDTH)
        for number in [number for number in rows if not number & size]:
            upper, lower = rows[number], rows[number + size]
            rows[number] = _choose(builder, low, upper, builder.shl(lower, distance))
            rows[number + size] = _choose(builder, low, builder.lshr(upper, distance), lower)

    rows = dict[int, Any]()
    # In two rounds of small groups, so that few values are live at once.
    for start in range(0, 32, 8):
        group = {number: row(number) for number in range(start, start + 8)}
        for size in 1, 2, 4:
            swap(group, size)
        rows |= group
    for start in range(8):
        group = {number: rows[number] for number in range(start, 32, 8)}
        for size in 8, 16:
            swap(group, size)
        yield from group.items()


def _load(builder: Any, array: Any, index: Any) -> Any:
    return builder.load(address(builder, array, index, REGISTER), align=4)


@operation(two)
def load_two(builder: Any, array: Any, places: Any, entry: Any) -> tuple[Any, ...]:
    """Consecutive registers from `array[places[entry]]`, and from the next entry's place."""
    starts = _two_places(builder, places, entry)
    return tuple(builder.load(address(builder, array, at, VECTOR), align=4) for at in starts)


@operation(two)
def gather_two(builder: Any, array: Any, places: Any, entry: Any) -> tuple[Any, ...]:
    """The same, but with `CHAINS` places to an entry: one for each register."""
    first = builder.mul(entry, entry.type(CHAINS))
    firsts = (builder.add(first, first.type(2 * chain)) for chain in range(CHAINS))
    pairs = [_two_places(builder, places, at) for at in firsts]
    return tuple(_join(builder, [_load(builder, array, p[i]) for p in pairs]) for i in range(2))


def _two_places(builder: Any, places: Any, first: Any) -> tuple[Any, Any]:
    """By one load, because each takes the turn of two vector loads."""
    both = builder.load(address(builder, places, first, first.type), align=4)
    return builder.and_(both, both.type(0xFFFFFFFF)), builder.lshr(both, both.type(32))


def _full_adder(negate_last: bool) -> Any:
    @operation(two)
    def add(builder: Any, a: Any, b: Any, c: Any) -> tuple[Any, Any]:
        if not HAS_TERNARY_LOGIC:
            odd = builder.xor(b, builder.not_(c) if negate_last else c)
            return _choose(builder, odd, a, b), builder.xor(a, odd)
        # The carry follows from the sum, so each instruction may overwrite one of its inputs.
        total = _ternary(builder, a, b, c, 0x69 if negate_last else 0x96, in_order=True)
        return _ternary(builder, b, c, total, 0x71 if negate_last else 0xD4, in_order=True), total

    return add


# Each returns the carry and the sum: of a + b + c, and of a + b + (1 - c).
full_add, full_subtract = _full_adder(False), _full_adder(True)


def _choose(builder: Any, mask: Any, where_set: Any, elsewhere: Any) -> Any:
    if HAS_TERNARY_LOGIC:
        return _ternary(builder, where_set, elsewhere, mask, 0xE4)
    return builder.xor(builder.and_(builder.xor(where_set, elsewhere), mask), elsewhere)


def _ternary(builder: Any, a: Any, b: Any, c: Any, table: int, *, in_order: bool = False) -> Any:
    """Any function of three bits in one instruction. LLVM finds too few of these by itself.

    Unless they are kept `in_order`, it also starts many loads early, and runs out of registers.
    """
    kind, text = ir.FunctionType(REGISTER, [REGISTER] * 3), f"vpternlogd $${table}, $3, $2, $0"
    registers = []
    for start in range(0, a.type.count, WIDTH):
        parts = [shuffle(builder, v, v, [*range(start, start + WIDTH)]) for v in (a, b, c)]
        registers.append(builder.asm(kind, text, "=v,0,v,v", parts, side_effect=in_order))
    return _join(builder, registers)


def _join(builder: Any, registers: list[Any]) -> Any:
    while len(registers) > 1:
        order = [*range(2 * registers[0].type.count)]
        pairs = zip(registers[::2], registers[1::2], strict=True)
        registers = [shuffle(builder, *pair, order) for pair in pairs]
    return registers[0]
