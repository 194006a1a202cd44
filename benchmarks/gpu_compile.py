"""The `compile` step of gpu.py: what NVRTC makes of each kernel. It needs no GPU."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from cuda.pathfinder import find_nvidia_binary_utility

import gpusearch as gs
from gpusearch.backends.cuda.compiler import compile_cubin
from gpusearch.backends.cuda.kernels import Kernel, list_candidates, specialise_kernel
from gpusearch.parallel import core_count, parallel_map
from gpusearch.scoring import Matcher

# Shared memory per thread block, by compute capability.
SHARED_KILOBYTES = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def inspect_all_kernels(layout_name: str) -> dict[str, Any]:
    matcher = Matcher(gs.Population(layout_name).layout)
    builds = [
        (specialise_kernel(name, matcher, kilobytes << 10), capability)
        for capability, kilobytes in SHARED_KILOBYTES.items()
        for name in list_candidates(capability)
    ]
    reports = parallel_map(lambda build: inspect_kernel(*build), builds, threads=core_count())
    kernels = list(reports)
    for report in kernels:
        assert not report["spill_bytes"], report
        assert not report["serialised_wgmma"], report
        assert report["matrix_instructions"] or report["name"] == "popcount", report
    return {"kernels": kernels}


def inspect_kernel(kernel: Kernel, capability: int) -> dict[str, Any]:
    cubin, log = compile_cubin(kernel.source, capability)
    with tempfile.TemporaryDirectory() as directory:
        cubin_path = Path(directory, "scan.cubin")
        cubin_path.write_bytes(cubin)
        disassembler = shutil.which("nvdisasm") or find_nvidia_binary_utility("nvdisasm")
        listing = subprocess.check_output([disassembler, cubin_path], text=True)
    matrix_opcodes = re.findall(r"\b[A-Z]*MMA\.[\w.]+", listing)
    # An emulated one-bit product shows as IMMA, or as a subroutine with another BMMA.
    native_pattern = {"wgmma": "BGMMA", "and": "BMMA.*AND", "xor": "BMMA.*XOR", "int8": "IMMA"}
    pattern = native_pattern.get(kernel.spec.counter, "$^")
    local_accesses = re.findall(r"\b(?:STL|LDL)(?:\.[A-Z]+)*(?:\.(\d+))?", listing)
    return {
        "name": kernel.name,
        "capability": capability,
        "job": kernel.spec.job,
        "registers": _read_attribute(listing, "REGCOUNT"),
        "spill_bytes": sum(int(bits or 32) // 8 for bits in local_accesses),
        "matrix_instructions": sum(bool(re.match(pattern, opcode)) for opcode in matrix_opcodes),
        "opcodes": sorted(set(matrix_opcodes)),
        "serialised_wgmma": "Performance Loss" in log,
    }


def _read_attribute(listing: str, name: str) -> int:
    """The section .nv.info has a word with the function's index, and then one with the value."""
    match = re.search(rf"EIATTR_{name}\b.*?index@.*?\.word\s+(0x[0-9a-f]+)", listing, re.DOTALL)
    assert match, f"the listing has no attribute {name}"
    return int(match[1], 16)
