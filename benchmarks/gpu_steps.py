"""The steps of gpu.py. Each checks the results that it timed, and returns its figures."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import common
import gpu_baselines
import numpy as np

import gpusearch as gs
from gpusearch.backends import cuda
from gpusearch.backends.contract import NearestRequest, Span
from gpusearch.backends.cuda import choice, kernels
from gpusearch.backends.cuda.device import Device
from gpusearch.backends.cuda.program import Program
from gpusearch.backends.cuda.scan import CudaScan
from gpusearch.backends.cuda.self_test import run_self_test
from gpusearch.fleet.pieces import by_host
from gpusearch.parallel import core_count, parallel_map
from gpusearch.scoring import Matcher

Figures = dict[str, Any]

# Changes to a row of the kernel table, by job.
SWEEP_CHANGES = {
    "single": [
        {"load_hint": ".L2::256B"},
        {"load_hint": ".L1::no_allocate.L2::256B"},
        {"load_hint": ""},
        {"prefetch_depth": 1, "min_resident_blocks": 4},
        {"prefetch_depth": 4, "min_resident_blocks": 2},
        {"wave_count": 1},
        {"wave_count": 32},
    ],
    "batch": [
        {"load_hint": ".L2::256B"},
        {"load_hint": ""},
        {"prefetch_depth": 1},
        {"prefetch_depth": 1, "load_hint": ".L2::256B"},
        {"max_block_groups": 1},
        {"max_block_groups": 1, "load_hint": ".L1::no_allocate.L2::256B"},
        {"wave_count": 4},
        {"max_block_count": 16},
    ],
}


class Steps(SimpleNamespace):
    """Its attributes are gpu.py's settings, and `cupy`. Step NAME is the method `run_NAME`."""

    def run_compile(self) -> Figures:
        import gpu_compile

        return gpu_compile.inspect_all_kernels(self.layout)

    def run_host(self) -> Figures:
        import gpu_host

        return gpu_host.measure_host_seconds(
            self.layout, self.count, self.probes, self.seconds, Path(self.directory)
        )

    def run_card(self) -> Figures:
        device, start_time = Device(0), time.perf_counter()
        choice.clear_trial_results()
        candidates = choice.evaluate_candidates(device, self._create_matcher(), None)
        assert not any(result.error_message for _, result in candidates), candidates
        return {
            "name": device.model,
            "cupy": self.cupy.__version__,
            "first_use_seconds": time.perf_counter() - start_time,
            "trial_pairs_a_second": {
                kernel.name: result.pairs_per_second for kernel, result in candidates
            },
        }

    def run_enrol(self) -> Figures:
        with self._open_gallery() as gallery:
            return {"templates": len(gallery)}

    def run_bandwidth(self) -> Figures:
        """One probe on copies of the gallery, beside a plain copy within the GPU's memory."""
        with self._open_searcher() as searcher:
            loaded_gallery, probe = searcher.refresh(), self._generate_mates(1)
            spans = list(loaded_gallery.everything)
            for copy_index in range(1, self.copies):
                for shard, span in zip(
                    loaded_gallery.snapshot.shards, loaded_gallery.everything, strict=True
                ):
                    block = loaded_gallery.fleet.keep(shard.templates(["codes", "masks"]))
                    spans.append(Span(block, 0, span.stop, copy_index * self.count + span.offset))
            gallery_bytes = 2 * probe.layout.row_bytes * self.count
            source, target = (
                self.cupy.empty(min(gallery_bytes, 1 << 31), np.uint8) for _ in range(2)
            )

            def copy_memory() -> None:
                self.cupy.copyto(target, source)
                self.cupy.cuda.Device().synchronize()

            search = partial(loaded_gallery.query(probe).closest, spans, k=self.copies)
            rankings, hits = searcher.identify(probe), search()
            common.check_answers(self.layout, probe, rankings)
            assert hits["score"].tolist() == [rankings[0][0].score] * self.copies
            assert (np.diff(hits["row"]) == self.count).all(), "each copy must hold the mate"
            scan_seconds, copy_seconds = common.race(search, copy_memory, seconds=self.seconds)
        scan_rate, copy_rate = (
            gallery_bytes * self.copies / scan_seconds,
            2 * source.size / copy_seconds,
        )
        return {
            "templates": self.count * self.copies,
            "bytes_a_second": scan_rate,
            "copy_bytes_a_second": copy_rate,  # Read and written.
            "share_of_copy": scan_rate / copy_rate,
        }

    def run_latency(self) -> Figures:
        with self._open_searcher() as searcher:
            figures = self._time_identify(searcher, 1)
            for probe_count in 2, 4, 8:
                figures[f"{probe_count}_probes"] = self._time_identify(searcher, probe_count)
        return figures

    def run_batch(self) -> Figures:
        with self._open_searcher() as searcher:
            return self._time_identify(searcher, self.probes)

    def run_dedupe(self) -> Figures:
        """The whole call, with loading and calibration, on a gallery without duplicates."""
        with (
            self._open_gallery() as gallery,
            mock.patch.object(cuda, "count_devices", return_value=1),
        ):
            start_time = time.perf_counter()
            duplicates = gs.find_duplicates(gallery, device="gpu", resume=False)
            seconds = time.perf_counter() - start_time
        assert len(duplicates) <= 1, "more than one false pair is very unlikely"
        return {"seconds": seconds, "pairs_a_second": self.count * (self.count - 1) / 2 / seconds}

    def run_streaming(self) -> Figures:
        """With a memory limit of a quarter of the gallery."""
        limit = self.count * 2 * gs.Population(self.layout).layout.row_bytes // 4
        return self._compare_with_one_device(partial(self._open_searcher, memory_limit=limit))

    def run_cards(self) -> Figures:
        if cuda.count_devices() < 2:
            return {"status": "skipped", "output": "only one GPU is visible"}
        return self._compare_with_one_device(partial(self._open_searcher, cuda.count_devices()))

    def run_int8(self) -> Figures:
        return gpu_baselines.int8_products(self.cupy, self.layout, self.probes, self.seconds)

    def run_peer(self) -> Figures:
        return gpu_baselines.cuda_iris_matcher(self.probes, self.seconds)

    def run_sweep(self) -> Figures:
        """Every kernel that the GPU can run, and other settings for the two that it selects."""
        with self._open_searcher() as searcher:
            ((holder, spans),) = by_host(searcher.refresh().everything).items()
            device, matcher = holder.backend.device, searcher.matcher
            candidates = choice.evaluate_candidates(device, matcher, None)
            variants = [(name, {}) for name in self._list_runnable_kernels(device)]
            for job, changes in SWEEP_CHANGES.items():
                selected_name = choice.choose_candidate(candidates, job).kernel.name
                variants += [(selected_name, change) for change in changes]
            specialised = [_specialise_variant(device, matcher, *variant) for variant in variants]
            sources = [kernel.source for kernel in specialised]
            list(parallel_map(device.compile_source, dict.fromkeys(sources), threads=core_count()))
            mates = self._generate_mates(self.probes)
            rankings = searcher.identify(mates)
            common.check_answers(self.layout, mates[:8], rankings[:8])
            expected_scores = [candidate.score for ranking in rankings for candidate in ranking]
            figures = {}
            for kernel, (name, change) in zip(specialised, variants, strict=True):
                with device.activate():
                    program = Program(device, kernel, matcher)
                timings = []
                for probe_count in (1, 2) if kernel.spec.job == "single" else (4, 8, self.probes):
                    scan = CudaScan(program, matcher, mates[:probe_count], 0)
                    search = partial(_find_nearest, scan, spans, probe_count)
                    hits = search()
                    if (
                        hits is None
                        or hits["score"].tolist() != expected_scores[: 10 * probe_count]
                    ):
                        timings.append(f"{probe_count}: WRONG")
                        continue
                    (seconds,) = common.race(search, seconds=self.seconds / 20)
                    timings.append(f"{probe_count}: {1e3 * seconds:.3f} ms")
                label = " ".join([name, *(f"{key}={value}" for key, value in change.items())])
                figures[label] = ", ".join(timings)
        is_correct = not any("WRONG" in timings for timings in figures.values())
        return {"status": "passed" if is_correct else "failed", "by_probes": figures}

    def run_exercise(self) -> Figures:
        """Work for a sanitizer: the self-test of every kernel that the GPU can run."""
        self.cupy.cuda.set_allocator(None)  # In a pool, an overrun would land in valid memory.
        device, matcher = Device(0), self._create_matcher()
        device.multiprocessor_count = 2  # A full GPU would take minutes under a sanitizer.
        names = self._list_runnable_kernels(device)
        for name in names:
            with device.activate():
                program = Program(device, _specialise_variant(device, matcher, name, {}), matcher)
            run_self_test(program, matcher)
        return {"kernels": names}

    def _time_identify(self, searcher: gs.Searcher, probe_count: int) -> Figures:
        """From call to result, with default decisions; and the scan and selection alone."""
        probes, loaded_gallery = self._generate_mates(probe_count), searcher.refresh()
        common.check_answers(self.layout, probes, searcher.identify(probes, k=10))
        seconds, scan_seconds = common.race(
            partial(searcher.identify, probes, k=10),
            partial(loaded_gallery.query(probes).closest, loaded_gallery.everything, k=10),
            seconds=self.seconds,
        )
        return {
            "seconds": seconds,
            "scanning_seconds": scan_seconds,
            "host_seconds": _measure_busy_seconds(partial(searcher.identify, probes, k=10)),
            "pairs_a_second": probe_count * self.count / seconds,
        }

    def _compare_with_one_device(
        self, open_searcher: Callable[[], AbstractContextManager[gs.Searcher]]
    ) -> Figures:
        with self._open_searcher() as baseline, open_searcher() as searcher:
            figures: Figures = {"device": searcher.device}
            for probe_count in 1, self.probes:
                probes = self._generate_mates(probe_count)
                searches = [partial(each.identify, probes) for each in (baseline, searcher)]
                assert searches[1]() == searches[0]()
                baseline_seconds, seconds = common.race(*searches, seconds=self.seconds)
                figures[f"{probe_count}_probes"] = {
                    "seconds": seconds,
                    "speedup": baseline_seconds / seconds,
                }
        return figures

    def _open_gallery(self) -> AbstractContextManager[gs.Gallery]:
        return common.synthetic_gallery(self.layout, self.count, Path(self.directory))

    @contextmanager
    def _open_searcher(
        self, device_count: int = 1, memory_limit: int | None = None
    ) -> Iterator[gs.Searcher]:
        with self._open_gallery() as gallery:
            with mock.patch.object(cuda, "count_devices", return_value=device_count):
                searcher = gs.Searcher(gallery, device="gpu", memory_limit=memory_limit)
            with searcher:
                yield searcher

    def _generate_mates(self, count: int) -> gs.Templates:
        return common.mates(self.layout, self.count, count)

    def _create_matcher(self) -> Matcher:
        return Matcher(gs.Population(self.layout).layout)

    @staticmethod
    def _list_runnable_kernels(device: Device) -> list[str]:
        """Hopper also runs the instructions of the other generations."""
        if device.capability == 90:
            return list(kernels.KERNELS)
        return kernels.list_candidates(device.capability)


def _specialise_variant(
    device: Device, matcher: Matcher, name: str, change: dict[str, Any]
) -> kernels.Kernel:
    with mock.patch.dict(kernels.KERNELS, {name: kernels.KERNELS[name]._replace(**change)}):
        return kernels.specialise_kernel(name, matcher, device.max_shared_bytes)


def _measure_busy_seconds(search: Callable[[], object]) -> float:
    """Return the median duration of `search` without its waits for the GPU."""
    wait_for_event, durations = Device.wait_for_event, list[float]()

    def subtract_wait(device: Device, event: Any) -> None:
        start_time = time.perf_counter()
        wait_for_event(device, event)
        durations[-1] -= time.perf_counter() - start_time

    with mock.patch.object(Device, "wait_for_event", subtract_wait):
        for _ in range(9):
            durations.append(-time.perf_counter())
            search()
            durations[-1] += time.perf_counter()
    return float(np.median(durations))


def _find_nearest(scan: CudaScan, spans: list[Span], probe_count: int) -> np.ndarray:
    limits = np.full(probe_count, np.inf, np.float32)
    return scan.submit_nearest(spans, NearestRequest(10, limits, np.empty(0, int), 0, 1 << 20))()


def main(settings: str, step: str) -> None:
    steps = Steps(**json.loads(settings))
    if steps.emulate:
        sys.path.append(str(Path(__file__).parent.parent / "tests"))
        import emulator
        import pytest

        emulator.install_cupy(pytest.MonkeyPatch(), emulator.Cupy(90, device_count=2))
        emulator.skip_trials(pytest.MonkeyPatch())
    if step not in ("compile", "host"):
        import cupy

        steps.cupy = cupy
    print(json.dumps(getattr(steps, f"run_{step}")()))


if __name__ == "__main__":
    main(*sys.argv[1:])
