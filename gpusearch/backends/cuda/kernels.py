"""The table of scan kernels, and how each is specialised for a matcher."""

import math
from functools import cache
from importlib.resources import files
from typing import Literal, NamedTuple

from gpusearch.backends.cuda.geometry import CHUNK_UNITS, Geometry, choose_geometry
from gpusearch.scoring import GATE_SCALE, Matcher

TILE_ROWS = 16
MAX_SELECTED_COUNT = 1024  # The largest k of select.cu, whose final sort is quadratic in k.
_BLOCK_COLUMNS = 8
_PLANE_COUNT = 3
_MAX_PREFETCHING_BLOCK_COUNT = 16

type JobType = Literal["single", "batch"]


class Source(NamedTuple):
    """One translation unit: `.cu` files of this package, and the macros that precede them."""

    file_stems: tuple[str, ...]
    macros: tuple[tuple[str, object], ...] = ()

    @property
    def text(self) -> str:
        lines = [f"#define {name} {value}" for name, value in self.macros]
        return "\n".join([*lines, *map(_read_file, ("common", "instructions", *self.file_stems))])


SUPPORT_SOURCE = Source(("convert", "select"), (("MAX_SELECTED_COUNT", MAX_SELECTED_COUNT),))


class KernelSpec(NamedTuple):
    """A row of the table. The settings change the speed, and never the hits."""

    job: JobType  # A "single" kernel takes one probe per group; a "batch" kernel 4 or 8.
    counter: str  # Names its count_*.cu file.
    capabilities: range  # Where its instruction is native, which makes it a candidate.
    thread_count: int
    min_resident_blocks: int  # Per multiprocessor. It limits the registers of a thread.
    max_block_count: int  # Blocks of 8 columns whose accumulators fit the registers.
    prefetch_depth: int  # Chunks per iteration, if the segments' length allows.
    wave_count: int = 1  # More waves of shorter thread blocks balance the multiprocessors.
    max_block_groups: int = 1  # Probe groups that share a thread block's rows in the L1 cache.
    load_hint: str = ".L2::128B"
    stage_count: int = 0  # If not 0, the loop is that of scan_wide.cu.


_ALL, _TURING, _HOPPER = range(1000), range(75, 76), range(90, 91)
# Blackwell accepts one-bit products, but emulates each with about 100 instructions.
_AMPERE_TO_HOPPER, _BLACKWELL_AND_LATER = range(80, 91), range(100, 1000)

KERNELS = {
    "wgmma-batch": KernelSpec("batch", "wgmma", _HOPPER, 256, 1, 18, 2, max_block_groups=2),
    "wide": KernelSpec("batch", "wgmma", _HOPPER, 384, 1, 16, 1, stage_count=4),
    "and-batch": KernelSpec("batch", "and", _AMPERE_TO_HOPPER, 256, 1, 18, 1, max_block_groups=2),
    "and-single": KernelSpec("single", "and", _AMPERE_TO_HOPPER, 128, 3, 5, 2, wave_count=8),
    "xor-batch": KernelSpec("batch", "xor", _TURING, 256, 1, 18, 1, max_block_groups=2),
    "xor-single": KernelSpec("single", "xor", _TURING, 128, 2, 5, 2, wave_count=8),
    "int8-batch": KernelSpec("batch", "int8", _BLACKWELL_AND_LATER, 256, 1, 18, 1),
    "int8-single": KernelSpec("single", "int8", _BLACKWELL_AND_LATER, 128, 3, 5, 1, wave_count=8),
    "popcount": KernelSpec("single", "popcount", _ALL, 128, 2, 4, 1, wave_count=8),
}


class Kernel(NamedTuple):
    """A scan kernel for one geometry and number of shifts. job.cu defines the terms."""

    name: str
    spec: KernelSpec
    geometry: Geometry
    shift_count: int
    rotates_on_device: bool  # If not, the host supplies every rotation of a probe.
    group_size: int
    block_count: int
    pass_count: int
    uses_shared_memory: bool = True

    @property
    def is_wrapped(self) -> bool:
        return self.rotates_on_device and not self.spec.stage_count

    @property
    def pass_columns(self) -> int:
        return _BLOCK_COLUMNS * self.block_count

    @property
    def unit_words(self) -> int:
        return 4 * (self.group_size if self.is_wrapped else self.pass_columns)

    @property
    def pass_words(self) -> int:
        """The offset in a plane from one pass to the next."""
        return 4 * self.pass_columns * (1 if self.is_wrapped else self.geometry.unit_count)

    @property
    def segment_gap_words(self) -> int:
        """The wrapped units that follow each segment of a plane."""
        return self.pass_count * self.pass_words if self.is_wrapped else 0

    @property
    def plane_words(self) -> int:
        if not self.is_wrapped:
            return self.pass_count * self.pass_words
        gap_words = self.geometry.segment_count * self.segment_gap_words
        return self.geometry.unit_count * self.unit_words + gap_words

    @property
    def group_bytes(self) -> int:
        return 4 * _PLANE_COUNT * self.plane_words

    def count_shared_bytes(self, block_groups: int) -> int:
        if not self.spec.stage_count:
            return block_groups * self.group_bytes * self.uses_shared_memory
        # A thread has four vectors in each stage, and four minima of the same size.
        thread_bytes = 64 * self.spec.thread_count
        stage_bytes = 4 * _PLANE_COUNT * CHUNK_UNITS * self.unit_words + thread_bytes
        return self.spec.stage_count * stage_bytes + thread_bytes

    @property
    def source(self) -> Source:
        segment_chunks = self.geometry.segment_units // CHUNK_UNITS
        has_free_registers = self.block_count <= _MAX_PREFETCHING_BLOCK_COUNT
        prefetch_depth = self.spec.prefetch_depth if has_free_registers else 1
        macros: dict[str, object] = {
            "PREFILTER_SCALE": GATE_SCALE,
            "THREAD_COUNT": self.spec.thread_count,
            "MIN_RESIDENT_BLOCKS": self.spec.min_resident_blocks,
            "PREFETCH_DEPTH": math.gcd(prefetch_depth, segment_chunks),
            "LOAD_HINT": f'"{self.spec.load_hint}"',
            "GROUP_SIZE": self.group_size,
            "BLOCK_COUNT": self.block_count,
            "HAS_MANY_PASSES": int(self.pass_count > 1),
            "IS_WRAPPED": int(self.is_wrapped),
            "USES_SHARED_MEMORY": int(self.uses_shared_memory),
        }
        if self.spec.counter == "wgmma":
            macros |= _generate_wgmma_macros(self.pass_columns)
        if self.spec.stage_count:
            macros["STAGE_COUNT"] = self.spec.stage_count
            macros["WIDE_SHARED_BYTES"] = self.count_shared_bytes(1)
        loop_stem = "scan_wide" if self.spec.stage_count else "scan"
        file_stems = "job", f"count_{self.spec.counter}", "scoring", "tiles", loop_stem
        return Source(file_stems, tuple(macros.items()))


def list_candidates(capability: int) -> list[str]:
    """Return the names of the kernels for a compute capability, such as 90 for 9.0."""
    return [name for name, spec in KERNELS.items() if capability in spec.capabilities]


def specialise_kernel(name: str, matcher: Matcher, max_shared_bytes: int) -> Kernel | None:
    """Return None if the kernel needs more than `max_shared_bytes` per thread block."""
    spec, geometry, shift_count = (
        KERNELS[name],
        choose_geometry(matcher.layout),
        len(matcher.shifts),
    )
    rotates_on_device = matcher.shifts_are_rolls and geometry.supports_wrapping
    if spec.job == "single":
        group_sizes = [1]
    elif spec.stage_count:
        group_sizes = [8]
    else:
        # A second pass would read the rows again, as a smaller group does, but with more registers.
        group_sizes = [8, 4] if shift_count <= spec.max_block_count else [4]
    kernels = [
        Kernel(
            name,
            spec,
            geometry,
            shift_count,
            rotates_on_device,
            size,
            *_plan_passes(spec, size * shift_count),
        )
        for size in group_sizes
    ]
    for kernel in kernels:
        if kernel.count_shared_bytes(1) * spec.min_resident_blocks <= max_shared_bytes:
            return kernel
    return None if spec.counter == "wgmma" else kernels[0]._replace(uses_shared_memory=False)


def _plan_passes(spec: KernelSpec, column_count: int) -> tuple[int, int]:
    """Return (block_count, pass_count): the minimum of passes, and then of padding."""
    total_block_count = math.ceil(column_count / _BLOCK_COLUMNS)
    pass_count = math.ceil(total_block_count / spec.max_block_count)
    if pass_count > 1 and not spec.stage_count:
        # Each pair's minimum then stays in registers from one pass to the next.
        pass_count = math.ceil(total_block_count / (2 * spec.max_block_count // 3))
    # Above 24 columns, one-bit wgmma takes multiples of 16.
    block_multiple = 2 if spec.counter == "wgmma" else 1
    return math.ceil(total_block_count / pass_count / block_multiple) * block_multiple, pass_count


def _generate_wgmma_macros(column_count: int) -> dict[str, str]:
    """The operands are the accumulators, then those that `issue_wgmma` lists."""
    accumulator_count = column_count // 2
    operands = [f"%{index}" for index in range(accumulator_count + 7)]
    accumulators, fragment = ",".join(operands[:-7]), ",".join(operands[-7:-3])
    descriptor_low, descriptor_high, keep_accumulators = operands[-3:]
    instruction = (
        f"{{.reg .pred p; .reg .b64 b; setp.ne.b32 p, {keep_accumulators}, 0; "
        f"mov.b64 b, {{{descriptor_low}, {descriptor_high}}}; "
        f"wgmma.mma_async.sync.aligned.m64n{column_count}k256.s32.b1.b1.and.popc "
        f"{{{accumulators}}}, {{{fragment}}}, b, p;}}"
    )
    constraints = (f'"+r"(accumulators[{index}])' for index in range(accumulator_count))
    return {"WGMMA_INSTRUCTION": f'"{instruction}"', "WGMMA_ACCUMULATORS": ", ".join(constraints)}


@cache
def _read_file(stem: str) -> str:
    return files(__package__).joinpath(f"{stem}.cu").read_text("utf-8")
