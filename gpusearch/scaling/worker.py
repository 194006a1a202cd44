"""Runs each trial in a new process, so that its memory is its own and its death ends only it.

The job goes to standard input, so that no probe is written to the disk. The reply is one line.
"""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from gpusearch.errors import GpusearchError
from gpusearch.scaling.measuring import Record, measure
from gpusearch.scaling.plan import Method, Trial
from gpusearch.scaling.sources import Source
from gpusearch.scaling.subsets import Subset
from gpusearch.templates import Templates


def run(source: Source, trial: Trial, method: Method, scratch: Path, *, judge: bool) -> Record:
    """What `measure` returns or, if it failed, an "error"."""
    order = json.dumps([str(source.path), str(scratch), vars(trial), vars(method), judge])
    arrays = {"order": np.array(order), "mate_rows": source.mate_rows}
    np.savez(job := io.BytesIO(), **arrays, **source.probes.columns)  # type: ignore[arg-type]
    return _launch(job.getvalue())


def _launch(job: bytes) -> Record:
    process = subprocess.run(
        [sys.executable, "-P", "-c", f"from {__name__} import _main; _main()"],
        input=job,
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    if process.returncode < 0:
        return {"error": f"signal {-process.returncode} ended it; it may have run out of memory"}
    if process.returncode:
        last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return {"error": last_line or f"it ended with the status {process.returncode}"}
    return json.loads(process.stdout.splitlines()[-1])  # A user's index may print too.


def _work(job: bytes) -> Record:
    arrays = dict(np.load(io.BytesIO(job)))
    path, scratch, fields, method, judge = json.loads(arrays.pop("order").item())
    trial = Trial(**fields)
    try:
        subset = Subset(Path(path), trial.size, arrays.pop("mate_rows"), Path(scratch))
        probes = Templates(subset.layout, arrays)
        return measure(subset, probes, trial, Method(**method), judge=judge)
    except GpusearchError as error:
        return {"error": str(error)}


def _main() -> None:
    print(f"\n{json.dumps(_work(sys.stdin.buffer.read()))}")
