"""Test, sanitize, tune and time the GPU code on the first GPU, within ten minutes.

Each step is a process of its own, because a fault invalidates a CUDA context. A step that fails or
times out is recorded, and the others continue. The checkout need not be installed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
TOTAL_TIMEOUT_SECONDS = 580
SANITIZERS = "memcheck", "racecheck", "synccheck"
# The most telling steps come first, and those that need no GPU last.
STEP_TIMEOUT_SECONDS = {
    "card": 90,
    "enrol": 120,
    "latency": 45,
    "batch": 45,
    "bandwidth": 45,
    "sweep": 60,
    "int8": 30,
    "peer": 120,
    "streaming": 45,
    "cards": 45,
    "tests": 120,
    "dedupe": 180,
    **dict.fromkeys(SANITIZERS, 45),
    "compile": 120,
    "host": 120,
}
GPU_TEST_FILES = "test_backends.py", "test_fleet.py", "gpu"  # Other tests import FAISS.


def build_command(step: str, settings: dict[str, Any]) -> list[str]:
    if step == "tests":
        paths = (f"tests/{name}" for name in GPU_TEST_FILES)
        return [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-n",
            "auto",
            "--maxprocesses",
            "8",
            "-m",
            "gpu",
            *paths,
        ]
    worker = [sys.executable, "benchmarks/gpu_steps.py", json.dumps(settings)]
    if step in SANITIZERS:
        # Libraries probe for driver functions, which the sanitizer would count as errors.
        options = "--tool", step, "--error-exitcode", "1", "--report-api-errors", "no"
        return ["compute-sanitizer", *options, *worker, "exercise"]
    return [*worker, step]


def run_step(command: list[str], timeout_seconds: float) -> dict[str, Any]:
    """Return the step's status, with the figures that it printed or else its last output."""
    if timeout_seconds <= 0:
        return {"status": "out of time"}
    import_paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(import_paths)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,  # A sanitizer's subprocess can then be killed with it.
        )
    except OSError as error:
        return {"status": "failed", "output": str(error)}
    try:
        output = process.communicate(timeout=timeout_seconds)[0]
        status = "failed" if process.returncode else "passed"
    except (subprocess.TimeoutExpired, KeyboardInterrupt) as interruption:
        os.killpg(process.pid, signal.SIGKILL)
        if isinstance(interruption, KeyboardInterrupt):
            raise
        output, status = process.communicate()[0], "out of time"
    json_lines = [line for line in output.splitlines() if line.startswith('{"')]
    if status == "passed" and json_lines:
        return {"status": status} | json.loads(json_lines[-1])
    return {"status": status, "output": output[-4000:]}


def add_int8_speedup(results: dict[str, Any]) -> None:
    actual, baseline = (results.get(step, {}).get("pairs_a_second") for step in ("batch", "int8"))
    if actual and baseline:
        results["int8"]["our_speedup"] = actual / baseline


def format_figures(figures: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield names and values. Lists, which are long, are only in the JSON file."""
    for name, value in figures.items():
        if isinstance(value, dict):
            yield from format_figures(value, f"{prefix}{name}.")
        elif isinstance(value, float):
            yield prefix + name, f"{value:.4g}"
        elif not isinstance(value, list):
            yield prefix + name, str(value).strip().rpartition("\n")[2][:100]


def print_table(results: dict[str, Any]) -> None:
    print("| Step | Figure | Value |\n|---|---|---|")
    for step, figures in results.items():
        for name, value in format_figures(figures):
            if name != "step_seconds":
                print(f"| {step} | {name} | {value} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    parser.add_argument(
        "--steps", nargs="+", choices=STEP_TIMEOUT_SECONDS, default=list(STEP_TIMEOUT_SECONDS)
    )
    parser.add_argument("--layout", choices=["short", "long"], default="long")
    parser.add_argument("--count", type=int, default=1_000_000, help="templates in the gallery")
    parser.add_argument("--copies", type=int, default=10, help="of the gallery, for the bandwidth")
    parser.add_argument("--probes", type=int, default=256, help="in a batch")
    parser.add_argument("--seconds", type=float, default=1, help="to spend on each timing")
    parser.add_argument(
        "--keep", type=Path, help="a directory in which to keep and reuse galleries"
    )
    parser.add_argument("--emulate", action="store_true", help="try the steps without a GPU")
    settings = vars(parser.parse_args())
    output_path, steps, gallery_directory = map(settings.pop, ("out", "steps", "keep"))
    results, deadline = {"settings": settings}, time.monotonic() + TOTAL_TIMEOUT_SECONDS
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = str(gallery_directory.resolve()) if gallery_directory else temporary_directory
        for step in steps:
            start_time = time.monotonic()
            command = build_command(step, settings | {"directory": directory})
            result = run_step(command, min(STEP_TIMEOUT_SECONDS[step], deadline - start_time))
            results[step] = result | {"step_seconds": round(time.monotonic() - start_time, 1)}
            add_int8_speedup(results)
            output_path.write_text(json.dumps(results, indent=2) + "\n")
            print(
                f"{step}: {result['status']} after {results[step]['step_seconds']} s",
                file=sys.stderr,
            )
    print_table(results)
    return int(any(results[step]["status"] not in ("passed", "skipped") for step in steps))


if __name__ == "__main__":
    sys.exit(main())
