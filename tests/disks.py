"""A disk that fails at a chosen step, and one that tells what a crash could leave of a folder."""

import itertools
import os
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

# The calls by which names come and go, and by which anything becomes durable.
STEPS = (Path, "touch"), (os, "mkdir"), (os, "fsync"), (os, "replace"), (os, "unlink")


def names_in(folder):
    return {path.name for path in folder.iterdir()}


@contextmanager
def stepping(step):
    """Have `step(name, subject, call)` make each of those calls."""

    def hook(name, real):
        return lambda *given, **options: step(name, given[0], lambda: real(*given, **options))

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in STEPS:
            patch.setattr(owner, name, hook(name, getattr(owner, name)))
        yield


@contextmanager
def files_up_to(size):
    """Have the system itself refuse longer files, so that writes fail in HDF5's C code too."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class VolatileDisk:
    """Follows a folder through `stepping`, and gathers the `images` that a crash could leave.

    Until the folder is synced, each change of a name may or may not last, whatever their order.
    Until a file is synced, it may be whole, cut or zeros. Being killed is the case where all lasts.
    """

    def __init__(self, folder):
        self.folder, self.images = folder, set()
        self._handles = {}  # By inode. Held open, so that no number is used twice.
        self._lasting = self._names()
        self._synced = {inode: self._read(inode) for inode in self._handles}

    def step(self, name, subject, call):
        self.images |= self.now()
        call()
        names = self._names()
        if name == "fsync":
            status = os.fstat(subject)
            if not stat.S_ISDIR(status.st_mode):
                self._synced[status.st_ino] = self._read(status.st_ino)
            elif os.path.samestat(status, self.folder.stat()):
                self._lasting = names
        self.images |= self.now()

    def now(self):
        """What a crash at this moment could leave: sets of (name, bytes)."""
        names, fates = self._names(), []
        for name in names.keys() | self._lasting.keys():
            inodes = {names.get(name), self._lasting.get(name)}
            fates.append({(name, data) for inode in inodes for data in self._remains(inode)})
        return {
            frozenset((name, data) for name, data in image if data is not None)
            for image in itertools.product(*fates)
        }

    def close(self):
        for handle in self._handles.values():
            os.close(handle)

    def _remains(self, inode):
        if inode is None:
            return [None]
        data = self._read(inode)
        if data == self._synced.get(inode):
            return [data]
        return [data, data[: len(data) // 2], bytes(len(data))]

    def _names(self):
        paths = (path for path in self.folder.glob("*") if path.name != "writer.lock")
        names = {path.name: path.stat().st_ino for path in paths}
        for name, inode in names.items():
            if inode not in self._handles:
                self._handles[inode] = os.open(self.folder / name, os.O_RDONLY)
        return names

    def _read(self, inode):
        return os.pread(self._handles[inode], os.fstat(self._handles[inode]).st_size, 0)
