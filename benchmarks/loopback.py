"""A Ray cluster on this machine, started by the commands of docs/cluster.md. The tests use it too.

It runs in namespaces of its own: the network has only loopback, and when the first process ends,
so do all the others.
"""

import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ADDRESS = "127.0.1.1:6379"

_UNSHARE = "unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"
# A shell stays the first process, to reap orphans and to let the program receive its signals.
_ENTER = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
with socket.socket() as handle:
    fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvp("sh", ["sh", "-c", '"$@"; exit $?', "sh", *sys.argv[1:]])
"""


def run_isolated(command: Sequence[str], **options: object) -> subprocess.CompletedProcess:
    """Run in new namespaces, with a home and a folder for temporary files that are then removed."""
    # Under /tmp, since the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="gs", dir="/tmp") as home:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "XDG_"))}
        environment = inherited | {
            "GPUSEARCH_ISOLATED": "1",
            "HOME": home,
            "RAY_TMPDIR": home,
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
        }
        entered = [*_UNSHARE, sys.executable, "-c", _ENTER, *command]
        return subprocess.run(entered, env=environment, **options)


def why_not_isolated() -> str | None:
    """What keeps this machine from making the namespaces, if anything does."""
    try:
        tried = run_isolated(["true"], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return tried.stderr.strip() or "unshare failed" if tried.returncode else None


def is_isolated() -> bool:
    return "GPUSEARCH_ISOLATED" in os.environ


def start_head(*options: str) -> None:
    """This also gives the present process the environment that the page asks of every shell."""
    assert is_isolated()
    # Some kernels give every namespace idle tunnel devices, so it is the routes that tell.
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "there is a way out"
    assert (1, "lo") in socket.if_nameindex()
    exports, head, _ = _commands()
    os.environ.update(pair.split("=") for pair in shlex.split(exports)[1:])
    _shell(f"{head} {shlex.join(options)}", {})


def start_worker(number: int, *options: str, environment: Mapping[str, str] = {}) -> str:
    """Start a node with one core, and return its address. `number` is 2 or more."""
    # Nodes that share a machine need ports of their own.
    ports = (
        f"--min-worker-port={10_000 + 500 * number}",
        f"--max-worker-port={10_499 + 500 * number}",
    )
    more = shlex.join(["--num-cpus=1", "--num-gpus=0", *ports, *options])
    _shell(
        f"{_commands()[2].replace('127.0.1.2', node := f'127.0.1.{number}')} {more}", environment
    )
    return node


def _commands() -> list[str]:
    page = (ROOT / "docs/cluster.md").read_text(encoding="utf-8").replace("10.0.0.", "127.0.1.")
    return re.findall(r"^```sh\n(.*?)\n```", page, re.MULTILINE | re.DOTALL)[:3]


def _shell(script: str, environment: Mapping[str, str]) -> None:
    with tempfile.TemporaryFile("w+") as said:  # The node's processes would keep a pipe open.
        options = {"env": {**os.environ, **environment}, "cwd": Path.home()}
        if subprocess.call(["sh", "-ec", script], stdout=said, stderr=said, **options):
            said.seek(0)
            raise RuntimeError(f"{script}\n{said.read()}")
