"""Ctrl-C stops each long command, quietly, and leaves nothing behind."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import Future
from pathlib import Path

import pytest
from disks import names_in

import gpusearch as gs
from gpusearch import imaging
from gpusearch.cli import interrupts

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")

# Each says when it is ready: until then, Ctrl-C would only interrupt Python's own start.
SCRIPT = "import sys, gpusearch.cli as cli; print(flush=True); sys.exit(cli.main())"
COMMANDS = [
    "enroll new all.h5",
    "enroll gallery more.h5",
    "enroll gallery more.h5 --reject-duplicates",
    "identify gallery more.h5 --format csv",
    "index gallery --kind patches",
    "compact gallery",
    "check gallery",
    "export gallery --out out.h5",
    "encode all.h5 --out out.npz",
    "calibrate gallery",
    "dedupe gallery",
    "evaluate gallery mates.h5 --out report",
    "scale --out scale --size 300k --seconds 60",
    "synth trial --count 1000000",
    "synth trial --images --count 300",
    "demo",
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, eyes, count = tmp_path_factory.mktemp("data"), gs.Population(), 200_000
    gs.Gallery.create_with(folder / "gallery", eyes.stream(count), layout=eyes.layout)
    gallery = gs.Gallery.open(folder / "gallery")
    gallery.delete(["eye-1-0"])
    gs.write_templates(folder / "all.h5", gallery.batches())
    gs.write_templates(folder / "more.h5", eyes.templates(range(count, count + 50_000)))
    gs.write_templates(folder / "mates.h5", eyes.templates(range(2, 2000), sample=1))
    return folder


@pytest.fixture(autouse=True)
def as_in_the_foreground():
    """A shell's background job ignores Ctrl-C, and so would the commands that it starts."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, usual)


def start(command, folder):
    places = {"TMPDIR": folder, "XDG_CACHE_HOME": folder / "cache"}
    process = subprocess.Popen(
        [sys.executable, "-c", SCRIPT, *shlex.split(command)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | places,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    process.stdout.readline()
    return process


def interrupt(process):
    """As a terminal does: the whole group of processes. Returns the seconds that it took."""
    started = time.perf_counter()
    os.killpg(process.pid, signal.SIGINT)
    try:
        errors = process.communicate(timeout=30)[1].decode()
    finally:
        process.kill()
    assert "Traceback" not in errors, errors
    assert process.returncode in (130, -signal.SIGINT, 0), errors
    return time.perf_counter() - started


def test_an_enrolment_that_waits_for_another_writer(tmp_path, make_gallery):
    gallery = make_gallery(templates := gs.Population().templates(range(3)))
    gs.write_templates(tmp_path / "t.h5", templates)
    with gallery.transaction(), start(f"enroll {gallery.path.name} t.h5", tmp_path) as process:
        assert b"Waiting for another writer" in process.stderr.readline()
        interrupt(process)
    assert process.returncode == 130


def swallow(number):
    weakref.finalize(set(), signal.raise_signal, number)


def disguise(number):
    try:
        signal.raise_signal(number)
    except BaseException as error:
        raise SystemError("returned a result with an exception set") from error


@pytest.mark.parametrize("mishandle", [swallow, disguise])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_a_library_mishandles_still_stops_it(run, monkeypatch, number, mishandle):
    def draw(*arguments):
        mishandle(number)
        return real(*arguments)

    real = gs.Population.stream
    monkeypatch.setattr(gs.Population, "stream", draw)
    assert run("synth", "trial", "--count", 5, status=128 + number).err == ""
    assert not Path("trial").exists()


def test_a_signal_leaves_no_future_locked():
    def just_after_locking(frame, event, function):
        if event == "c_return" and frame.f_code.co_qualname == "Condition.__enter__":
            sys.setprofile(None)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    def cancel():
        with interrupts.stoppable():
            sys.setprofile(just_after_locking)
            future.cancel()

    future = Future()
    with pytest.raises(interrupts.Stopped):
        cancel()
    (other := threading.Thread(target=future.done, daemon=True)).start()
    other.join(5)
    assert not other.is_alive()


@pytest.mark.parametrize("exists", [False, True])
def test_half_a_synthetic_set_is_not_left(run, monkeypatch, exists):
    def draw(eye, sample):
        if sample:
            raise KeyboardInterrupt
        return real(eye, sample, width=320, height=240)

    real = imaging.synthetic_eye
    monkeypatch.setattr(imaging, "synthetic_eye", draw)
    if exists:
        Path("trial").mkdir()
    run("synth", "trial", "--images", "--count", 1, status=130)
    assert list(Path().rglob("*")) == [Path("trial")] * exists


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0.2, 0.7, 2, 5])
@pytest.mark.parametrize("command", COMMANDS)
def test_every_long_command(data, tmp_path, command, delay):
    """Run with -s to see how long each takes to stop."""
    folder = shutil.copytree(data, tmp_path / "work", copy_function=os.link)
    before = names_in(folder)
    with start(command, folder) as process:
        try:
            process.communicate(timeout=delay)
            pytest.skip("it had finished")
        except subprocess.TimeoutExpired:
            print(f"\n{command}, after {delay} s: stopped in {interrupt(process):.2f} s")

    gallery = gs.Gallery.open(folder / "gallery")
    gallery.check()
    assert len(gallery) in (199_999, 249_999)
    named = {record.name for record in gallery.snapshot().manifest.files}
    assert names_in(gallery.path) <= named | {"manifest.json", "writer.lock"}
    assert not list(folder.rglob("*.partial"))
    # What dedupe and scale keep is for resuming. Anything else must be a finished result.
    for name in names_in(folder) - before - {"cache", "scale"}:
        assert is_finished(folder / name), name
    shutil.rmtree(folder)


def is_finished(path: Path):
    if path.suffix:
        return len(gs.read_templates(path)) == 199_999
    if path.name == "new":
        return len(gs.Gallery.open(path)) == 199_999
    return (path / "summary.json").exists() or (path / "strangers.h5").exists()
