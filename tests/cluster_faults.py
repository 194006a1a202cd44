"""What `cluster_cases.py` sends to workers, to look inside them and to make them fail."""

import contextlib
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import loopback
from gpusearch.backends.selection import Closest
from gpusearch.cluster import cargo
from gpusearch.fleet import Source
from gpusearch.gallery.shard import Shard


@dataclass(frozen=True)
class Fault:
    """Kills the process that calls it. With a `sign`, only the first one, which leaves that."""

    sign: Path | None = None

    def __call__(self):
        with contextlib.suppress(FileExistsError):
            if self.sign:
                self.sign.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class Struck(Closest):
    """The fault strikes once some rows have been scanned."""

    fault: Fault = Fault()

    def run(self, ready, windows):
        def struck():
            for window in windows:
                yield window[:1]
                self.fault()
                yield window[1:]

        return super().run(ready, struck())


@dataclass(frozen=True)
class Endless:
    """Runs until it is stopped. Meanwhile `sign` holds the id of its process."""

    sign: Path

    def run(self, ready, windows):
        self.sign.write_text(str(os.getpid()))
        sys._getframe(1).f_locals["stop"].wait()
        self.sign.unlink()


def in_next_load(fault, fleet):
    verify = Source.verify
    Source.verify = lambda *given, **named: (verify(*given, **named), fault())


def mount(folder, fleet):
    """As if this node had another folder at the gallery's path."""
    cargo.Shard = Shard if folder is None else _shard_in(folder)


def _shard_in(folder):
    class Elsewhere(Shard):
        def __init__(self, _, *rest):
            super().__init__(folder, *rest)

    return Elsewhere


def break_card(fleet):
    def fail(card):
        raise RuntimeError("fell off the bus")

    if fleet.name.startswith("gpu"):
        sys.modules["cupy"].on_scan = fail


def pid(fleet):
    return os.getpid()


def node(fleet):
    return sys.modules["ray"].util.get_node_ip_address()


def visible_cards(fleet):
    return os.environ["CUDA_VISIBLE_DEVICES"]


def held_bytes(fleet):
    return fleet.shares().total()


def erased_files(fleet):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if ".h5 (del" in line]


def positions(part):
    return np.unique(part._arrays[1] // 256).tolist()


def end_node(address):
    end_processes(f"--node_ip_address={address}")
    end_processes(f"--node-ip-address={address}")


def end_processes(word):
    """Those with this in their command. The namespace holds only processes of these tests."""
    assert loopback.is_isolated()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if any(part.endswith(word) for part in path.read_text().split("\0")):
                os.kill(int(path.parent.name), signal.SIGKILL)
