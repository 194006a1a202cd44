import functools
import itertools
import sys
from types import SimpleNamespace

import emulator
import pytest
from helpers import require
from hypothesis import HealthCheck, settings

import gpusearch as gs
from gpusearch import cli
from gpusearch.backends import cpu, cuda
from gpusearch.backends.cuda.choice import KERNEL_VARIABLE
from gpusearch.backends.cuda.kernels import KERNELS
from gpusearch.fleet import placement

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

_CPU_DEVICES = "reference", "cpu-popcount", "cpu-edges"
_EMULATED_DEVICES = [f"emulated-{name}" for name in KERNELS]
_REAL_DEVICES = [pytest.param(f"gpu-{name}", marks=pytest.mark.gpu) for name in KERNELS]


@pytest.fixture(autouse=True, scope="session")
def isolate_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(name="emulate")
def create_emulator_installer(monkeypatch):
    """Return a function that replaces CuPy with an emulated one, whose kernels skip trials."""
    require(emulator.COMPILER, "the CUDA emulator needs a C++ compiler")
    emulator.skip_trials(monkeypatch)
    return functools.partial(emulator.install_cupy, monkeypatch)


@pytest.fixture(name="device", params=[*_CPU_DEVICES, *_EMULATED_DEVICES, *_REAL_DEVICES])
def select_device(request, monkeypatch):
    """Each backend and each GPU kernel in turn, as the `device` that selects it."""
    platform, _, kernel_name = request.param.partition("-")
    if platform == "cpu":
        backend_factory = functools.partial(cpu.CpuBackend, edge_scan=kernel_name == "edges")
        monkeypatch.setattr(cpu, "CpuBackend", backend_factory)
    if request.param in _CPU_DEVICES:
        return platform
    spec = KERNELS[kernel_name]
    monkeypatch.setenv(KERNEL_VARIABLE, kernel_name)
    if platform == "emulated":
        cupy = emulator.Cupy(max(spec.capabilities.start, 75), is_reversed=spec.job == "batch")
        request.getfixturevalue("emulate")(cupy)
        return "gpu"
    try:
        capability = cuda.CudaBackend().device.capability
    except gs.DeviceError as error:
        pytest.skip(f"needs a GPU: {error}")
    # Hopper also runs the instructions of the other generations.
    if capability not in spec.capabilities and capability != 90:
        pytest.skip(f"kernel {kernel_name} does not suit this GPU")
    emulator.skip_trials(monkeypatch)  # Each random layout would start a subprocess.
    return "gpu"


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(placement, "PIECE_ROWS", 4)


@pytest.fixture
def make_gallery(tmp_path):
    numbers = itertools.count()

    def make(templates, *, shard_rows=None, min_bits=None):
        path = tmp_path / f"gallery-{next(numbers)}"
        gallery = gs.Gallery.create(path, layout=templates.layout, shard_rows=shard_rows)
        gallery.enroll(templates, min_bits=min_bits)
        return gallery

    return make


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty folder, with no CuPy."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(cuda.device, "_has_driver", lambda: False)

    def run(*arguments, status=0):
        returned = cli.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert returned == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def start(make_gallery):
    """Start services, which run until the test ends."""
    from services import starter

    with starter(make_gallery) as start:
        yield start
