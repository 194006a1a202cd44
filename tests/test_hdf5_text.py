"""Damage to the text of an HDF5 file, which has no checksum, neither hangs nor crashes a reader."""

import os
import subprocess
import sys
from contextlib import suppress

import h5py
import pytest
from helpers import contents, random_bits, random_templates

import gpusearch as gs
from gpusearch.formats.heaps import HeapCheckingFile

TEXT_TYPE = bytes.fromhex("1901010010000000")  # How a file says: UTF-8 of variable length.


def write_with_h5py(path, ids, **options):
    with h5py.File(path, "w") as file:
        file["codes"], file["masks"] = random_bits(len(ids), (2, 16))
        file.create_dataset("ids", data=ids, dtype=h5py.string_dtype(), **options)
        file.attrs["encoder"] = "mine"


def python(script, *arguments):
    """In a process of its own, since nothing else ends a loop in the HDF5 library."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_any_damage_to_a_heap_or_a_type_of_text(tmp_path):
    gs.write_templates(tmp_path / "ours.h5", random_templates(2, encoder="mine"))
    write_with_h5py(tmp_path / "theirs.h5", ["a", "é" * 5])
    for path in list(tmp_path.iterdir()):
        data = path.read_bytes()
        heap = data.index(b"GCOL")
        types = [at + 1 for at in range(len(data)) if data.startswith(TEXT_TYPE, at)]
        for at in *range(heap, heap + 112), *types:
            for flip in 1, 255:
                damaged = data[:at] + bytes([data[at] ^ flip]) + data[at + 1 :]
                (tmp_path / f"{path.stem}-{at}-{flip}.h5").write_bytes(damaged)

    said = python("import sys, gpusearch as gs; print(*gs.stream_templates(sys.argv[1]))", tmp_path)

    assert "damaged where it keeps its text" in said
    assert "'ids' is damaged" in said
    assert "'encoder' is damaged" in said


def test_a_damaged_length_is_refused_before_memory_is_taken_for_it(tmp_path):
    write_with_h5py(path := tmp_path / "t.h5", ["a", "b"])
    with h5py.File(path) as file:
        at = file["ids"].id.get_offset() + 16 + 3
    data = path.read_bytes()
    path.write_bytes(data[:at] + b"\x10" + data[at + 1 :])
    with pytest.raises(gs.RejectedError, match="damaged where it keeps its text"):
        gs.read_templates(path)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_sound_heaps_of_any_filling_are_read(tmp_path, options):
    for last in range(1, 49, 4):  # The first heap is left with much, little or no free space.
        ids = ["a" * 1000, "b" * 1000, "c" * 1000, "d" * (970 + last)]
        ids += [f"GCOL{row}" for row in range(500)]
        write_with_h5py(tmp_path / "t.h5", ids, **options)
        assert gs.read_templates(tmp_path / "t.h5").ids == ids


def test_ctrl_c_at_any_read_stays_ctrl_c(tmp_path, monkeypatch):
    def interrupted(self, buffer):
        if not next(turns, False):
            monkeypatch.undo()
            raise KeyboardInterrupt
        return readinto(self, buffer)

    gs.write_templates(path := tmp_path / "t.h5", templates := random_templates(2))
    readinto, found, reads = HeapCheckingFile.readinto, None, 0
    while found is None:
        turns, reads = iter([True] * reads), reads + 1
        monkeypatch.setattr(HeapCheckingFile, "readinto", interrupted)
        with suppress(KeyboardInterrupt):
            found = gs.read_templates(path)
    assert reads > 5
    assert contents(found) == contents(templates)


def test_a_program_may_end_with_a_file_half_read(tmp_path):
    gs.write_templates(tmp_path / "t.h5", random_templates(2))
    script = """
import sys, threading, gpusearch as gs
def hold(stream):
    threading.Event().wait()
next(stream := gs.stream_templates(sys.argv[1]))
threading.Thread(target=hold, args=[stream], daemon=True).start()
"""
    python(script, tmp_path / "t.h5")
