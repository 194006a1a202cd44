"""What an installed gpusearch needs. `.ci/installs` tries real installs, which takes minutes."""

import importlib.util
import logging
import os
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numba
import pytest
from helpers import require

import gpusearch as gs
from gpusearch import compiled

ROOT = Path(__file__).parent.parent


@pytest.fixture
def build():
    require(importlib.util.find_spec("hatchling"), "building needs hatchling")
    return importlib.import_module("hatchling.build")


def test_the_wheel_has_every_file_of_the_package_and_no_other(build, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build.build_wheel(str(tmp_path))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}

    sources = [path for kind in ("py", "cu", "css") for path in ROOT.glob(f"gpusearch/**/*.{kind}")]
    assert shipped == {"gpusearch/py.typed", *(p.relative_to(ROOT).as_posix() for p in sources)}
    assert {"gpusearch/backends/cuda/scan.cu", "gpusearch/reports/report.css"} < shipped


def test_a_source_archive_leaves_out_galleries_made_in_the_clone(build, tmp_path, monkeypatch):
    for name in "pyproject.toml", "README.md", "gpusearch/__init__.py":
        (copy := tmp_path / "clone" / name).parent.mkdir(exist_ok=True)
        copy.write_bytes((ROOT / name).read_bytes())
    gs.Gallery.create(tmp_path / "clone/people", layout=gs.Layout((4, 32)))

    monkeypatch.chdir(tmp_path / "clone")
    with tarfile.open(tmp_path / build.build_sdist(str(tmp_path))) as archive:
        shipped = {name.partition("/")[2] for name in archive.getnames()}

    assert shipped == {"PKG-INFO", "README.md", "pyproject.toml", "gpusearch/__init__.py"}


@pytest.fixture
def compile_anew(tmp_path, monkeypatch):
    """Load a kernel where Numba can write to none of its own folders, since files are there."""
    for name in "__pycache__", "home":
        (tmp_path / name).touch()
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (source := tmp_path / "doubling.py").write_text("def double(n):\n    return 2 * n\n")

    def load():
        compiled._temporary_cache.cache_clear()
        exec(compile(source.read_text(), source, "exec"), names := {"__name__": __name__})
        double = compiled.kernel(names["double"])
        assert double(21) == 42
        return double

    yield load
    compiled._temporary_cache.cache_clear()


posix = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")


@posix
def test_a_read_only_install_and_home_still_compile_only_once(compile_anew):
    first, second = compile_anew(), compile_anew()

    assert (bool(first.stats.cache_hits), bool(second.stats.cache_hits)) == (False, True)
    assert numba.config.CACHE_DIR == ""


@posix
@pytest.mark.parametrize("fault", ["open to others", "a link", "another user's", "a file"])
def test_a_cache_that_others_could_fill_is_not_used(
    compile_anew, fault, tmp_path, monkeypatch, caplog
):
    if fault == "another user's":
        monkeypatch.setattr(os, "getuid", lambda own=os.getuid: own() + 1)
    folder = tmp_path / f"gpusearch-kernels-{os.getuid()}"
    if fault == "open to others":
        folder.mkdir()
        folder.chmod(0o777)
    elif fault == "a link":
        folder.symlink_to(tempfile.mkdtemp())
    elif fault == "a file":
        folder.touch(0o600)

    with caplog.at_level(logging.WARNING, "gpusearch"):
        compile_anew()

    assert not list(tmp_path.rglob("*.nbi"))
    assert "set NUMBA_CACHE_DIR" in caplog.text


def test_too_little_memory_is_one_line(run, monkeypatch):
    def exhausted(*_, **__):
        raise MemoryError

    monkeypatch.setattr(gs.Population, "templates", exhausted)
    (line,) = run("synth", "trial", status=1).err.splitlines()
    assert line.startswith("Error: out of memory")
