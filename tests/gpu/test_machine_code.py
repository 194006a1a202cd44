"""What NVIDIA's compiler makes of the kernels. These tests need no GPU."""

import sys
from importlib import metadata
from pathlib import Path

import pytest
from helpers import require

import gpusearch as gs
from gpusearch.backends.cuda import compiler
from gpusearch.backends.cuda.kernels import (
    KERNELS,
    SUPPORT_SOURCE,
    Source,
    list_candidates,
    specialise_kernel,
)
from gpusearch.scoring import Matcher

LONG_SHAPE, SHORT_SHAPE = (16, 256, 2, 2), (8, 128, 2)


@pytest.fixture(name="gpu_compile")
def import_compile_benchmark(monkeypatch):
    installed = {distribution.name for distribution in metadata.distributions()}
    tools = {"cuda-core", "nvidia-cuda-nvrtc", "nvidia-cuda-nvdisasm"}
    require(tools <= installed, "needs the extra 'nvrtc'")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    __import__("gpu_compile")
    return sys.modules["gpu_compile"]


@pytest.mark.parametrize(
    ("name", "capability", "shape", "max_shift"),
    [
        ("xor-batch", 75, LONG_SHAPE, 15),
        ("xor-single", 75, SHORT_SHAPE, 8),
        ("and-batch", 80, LONG_SHAPE, 15),
        ("and-batch", 86, (20, 240, 2), 8),
        ("and-single", 89, LONG_SHAPE, 15),
        ("wgmma-batch", 90, LONG_SHAPE, 15),
        ("wgmma-batch", 90, LONG_SHAPE, 40),
        ("wgmma-batch", 90, SHORT_SHAPE, 8),
        ("wgmma-batch", 90, (7, 333, 3), 8),
        ("wide", 90, LONG_SHAPE, 15),
        ("int8-batch", 100, SHORT_SHAPE, 8),
        ("int8-batch", 120, LONG_SHAPE, 15),
        ("int8-single", 120, LONG_SHAPE, 15),
        ("popcount", 75, LONG_SHAPE, 15),
    ],
)
def test_kernel_has_native_matrix_instructions_and_no_spills(
    gpu_compile, name, capability, shape, max_shift
):
    matcher = Matcher(gs.Layout(shape), max_shift=max_shift)
    kernel = specialise_kernel(name, matcher, gpu_compile.SHARED_KILOBYTES[capability] << 10)

    report = gpu_compile.inspect_kernel(kernel, capability)

    assert (report["spill_bytes"], report["serialised_wgmma"]) == (0, False)
    assert (report["matrix_instructions"] > 0) == (name != "popcount")
    assert len(report["opcodes"]) == (name != "popcount")
    assert 32 < report["registers"] <= 255


def test_inspection_detects_emulated_one_bit_products_and_spills(gpu_compile):
    kernel = specialise_kernel("and-single", Matcher(gs.Layout(SHORT_SHAPE)), 99 << 10)
    kernel = kernel._replace(spec=kernel.spec._replace(min_resident_blocks=8))

    report = gpu_compile.inspect_kernel(kernel, 120)

    assert report["matrix_instructions"] == 0
    assert report["spill_bytes"] > 0


@pytest.mark.usefixtures("gpu_compile")
def test_cubin_is_compiled_once(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = compiler.get_cubin_path(SUPPORT_SOURCE, 75, (13, 0))
    monkeypatch.setattr(compiler, "compile_cubin", None)

    assert compiler.get_cubin_path(SUPPORT_SOURCE, 75, (13, 0)) == path
    assert path.read_bytes().startswith(b"\x7fELF")
    assert path.is_relative_to(tmp_path)


@pytest.mark.usefixtures("gpu_compile")
def test_compiler_error_names_the_target():
    with pytest.raises(gs.DeviceError, match="NVRTC cannot compile for sm_90a"):
        compiler.compile_cubin(Source(("scan",)), 90)


@pytest.mark.parametrize("capability", [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121])
def test_every_generation_since_turing_has_tensor_core_kernels(capability):
    specs = [KERNELS[name] for name in list_candidates(capability) if name != "popcount"]
    assert {spec.job for spec in specs} == {"single", "batch"}


@pytest.mark.parametrize("name", KERNELS)
def test_any_shift_count_fits_registers_and_shared_memory(name):
    for max_shift in range(130):
        matcher = Matcher(gs.Layout(LONG_SHAPE), max_shift=max_shift)
        kernel = specialise_kernel(name, matcher, 227 << 10)
        assert kernel.block_count <= kernel.spec.max_block_count
        assert kernel.pass_count * kernel.pass_columns >= kernel.group_size * len(matcher.shifts)
        assert kernel.count_shared_bytes(1) * kernel.spec.min_resident_blocks <= 227 << 10
