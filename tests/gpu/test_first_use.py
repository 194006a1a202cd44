"""Kernel trials, their cache, and the choice of kernel."""

import os
import textwrap

import emulator
import pytest
from helpers import random_templates

import gpusearch as gs
from gpusearch.backends import cuda, diagnostics
from gpusearch.backends.cuda import choice, trial
from gpusearch.backends.cuda.kernels import KERNELS, specialise_kernel
from gpusearch.backends.cuda.program import Program
from gpusearch.backends.cuda.trial import TrialResult, run_isolated_trials
from gpusearch.backends.jobs import Ready
from gpusearch.scoring import Matcher

ENROLLED = random_templates(20)
SEGMENTED_LAYOUT = gs.Layout((12, 24, 7))  # Two segments of two chunks.


@pytest.fixture(autouse=True)
def use_empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(name="gallery")
def create_gallery(make_gallery):
    return make_gallery(ENROLLED)


def run_kernel_trial(name, matcher):
    device = cuda.CudaBackend().device
    kernel = specialise_kernel(name, matcher, device.max_shared_bytes)
    return trial.run_trial(device, kernel, matcher)


def patch_trials(monkeypatch, results_by_name):
    """Returns the list of the names that are tried."""
    tried_names = []

    def look_up_results(device, kernels, matcher):
        tried_names.extend(kernel.name for kernel in kernels)
        return [results_by_name.get(kernel.name, TrialResult(1e6)) for kernel in kernels]

    monkeypatch.setattr(trial, "run_isolated_trials", look_up_results)
    return tried_names


def get_chosen_name(probe_count):
    scan = cuda.CudaBackend().prepare(Matcher(ENROLLED.layout), ENROLLED[:probe_count])
    return scan._program.kernel.name


@pytest.mark.parametrize("name", KERNELS)
def test_correct_kernel_passes_its_trial(emulate, monkeypatch, name):
    emulate(emulator.Cupy(90))
    monkeypatch.setattr(trial, "_BYTES_PER_MULTIPROCESSOR", 1 << 12)

    result = run_kernel_trial(name, Matcher(SEGMENTED_LAYOUT))

    assert result.error_message is None
    assert result.pairs_per_second > 0


@pytest.mark.parametrize(
    ("name", "original", "replacement"),
    [
        ("and-single", "fence_probe_planes();\n  __syncthreads();", "fence_probe_planes();"),
        ("and-single", "words[lower], words[upper]", "words[upper], words[lower]"),
        ("and-single", "rows[0] += offset, rows[1] += offset", "rows[0] += offset"),
        ("and-single", "word_offset += matcher.segment_gap_words,", ""),
        ("and-single", "span.row_addresses[index]", "span.row_addresses[0]"),
        ("and-single", "row_index < span.row_count &&", "row_index + 1 < span.row_count &&"),
        ("and-single", "return {(int)fmax(slope, 0.0),", "return {(int)fmax(slope - 30, 0.0),"),
        ("and-single", "hit.overlap_bits / request.overlap_step", "0u"),
        ("and-single", "request.deleted_rows[deleted_index] == row", "false"),
        ("and-single", "<< 32 | hit.row", "<< 32 | ~hit.row"),
        ("and-single", "u32 begin_tile, end_tile;", "u32 begin_tile, end_tile, extra;"),
        ("xor-batch", "usable_column_bits[i % 2]", "usable_column_bits[0]"),
        ("int8-batch", "* 254", "* 253"),
        ("wgmma-batch", "word_offset + 2 * UNIT_WORDS", "word_offset + UNIT_WORDS"),
        ("wgmma-batch", "planes += assignment.group_index * 3 *", "planes += 0 *"),
        ("wide", "wait_for_copies<PREFETCH_STAGES - 1>", "wait_for_copies<PREFETCH_STAGES>"),
        ("wide", "order.column_count - shift", "order.column_count + shift"),
    ],
)
def test_trial_detects_an_injected_fault(emulate, name, original, replacement):
    emulate(emulator.Cupy(90, edit_source=lambda source: source.replace(original, replacement)))

    result = run_kernel_trial(name, Matcher(SEGMENTED_LAYOUT))

    assert "failed" in result.error_message


def test_self_test_fills_the_device_several_times(emulate, monkeypatch):
    emulate(cupy := emulator.Cupy(90))
    monkeypatch.setattr(trial, "measure_pair_rate", lambda *_, **__: 1.0)
    tile_counts, launch_scan = [], Program.launch_scan
    monkeypatch.setattr(
        Program,
        "launch_scan",
        lambda *arguments: tile_counts.append(len(arguments[-1])) or launch_scan(*arguments),
    )

    assert run_kernel_trial("wgmma-batch", Matcher(ENROLLED.layout)).error_message is None
    assert max(tile_counts) >= 3 * cupy.properties["multiProcessorCount"] * 256 // 32


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [("__builtin_trap();", "exited with status"), ('for (;;) asm("");', "did not finish")],
    ids=["crash", "hang"],
)
def test_fault_in_a_trial_does_not_reach_the_search(
    emulate, monkeypatch, tmp_path, caplog, statement, expected_message
):
    # The subprocess imports this module as CuPy.
    (tmp_path / "cupy.py").write_text(
        textwrap.dedent(f"""
            import emulator, os, pytest, signal
            from gpusearch.backends.cuda import trial
            trial._BYTES_PER_MULTIPROCESSOR = 1 << 12
            edit = lambda source: source.replace("commit_wgmma(), wait_for_wgmma();", {statement!r})
            emulator.install_cupy(pytest.MonkeyPatch(), emulator.Cupy(90, edit_source=edit))
        """)
    )
    monkeypatch.syspath_prepend(tmp_path)
    emulate(cupy := emulator.Cupy(90))
    monkeypatch.setattr(trial, "run_isolated_trials", run_isolated_trials)
    monkeypatch.setattr(choice, "list_candidates", lambda _: ["wgmma-batch", "and-batch"])
    if expected_message == "did not finish":
        monkeypatch.setattr(trial.subprocess, "run", create_runner_that_times_out_once())

    assert get_chosen_name(4) == "and-batch"
    assert cupy.calls["scan"] == 0, "no trial ran in this process"
    assert (
        f"wgmma-batch is not used on the gpu (emulator): its trial {expected_message}"
        in caplog.text
    )


def create_runner_that_times_out_once():
    """The first subprocess times out as soon as it has started a kernel, however slow it is."""
    subprocess, run_process = trial.subprocess, trial.subprocess.run

    def run_until_started(command, *, input, env, **options):
        subprocess.run = run_process
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=env, **pipes) as process:
            process.stdin.write(input)
            process.stdin.close()
            first_line = process.stdout.readline()
            process.kill()
        raise subprocess.TimeoutExpired(command, options["timeout"], output=first_line)

    return run_until_started


def test_trials_run_in_this_process_if_the_gpu_admits_no_other(emulate, monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise OSError('the device is in exclusive mode')")
    monkeypatch.syspath_prepend(tmp_path)
    emulate(cupy := emulator.Cupy(80))
    monkeypatch.setattr(trial, "run_isolated_trials", run_isolated_trials)
    monkeypatch.setattr(trial, "_BYTES_PER_MULTIPROCESSOR", 1 << 12)
    monkeypatch.setenv(choice.KERNEL_VARIABLE, "and-single")

    assert get_chosen_name(1) == "and-single"
    assert cupy.calls["scan"] > 0


def test_fault_in_this_process_is_not_attributed_to_later_kernels(emulate, monkeypatch):
    def break_first_kernel(source):
        is_first_kernel = "mma_and_popcount(accumulators + " in source and "GROUP_SIZE 8" in source
        return (
            source.replace("u32 begin_tile, end_tile;", "u32 begin_tile, end_tile, extra;")
            if is_first_kernel
            else source
        )

    emulate(emulator.Cupy(80, edit_source=break_first_kernel))
    monkeypatch.setattr(trial, "run_isolated_trials", run_isolated_trials)
    monkeypatch.setattr(trial, "_run_subprocess", lambda *_: [])
    with pytest.raises(gs.DeviceError, match="LaunchFailure"):
        get_chosen_name(1)

    emulate(emulator.Cupy(80))
    tried_names = patch_trials(monkeypatch, {})
    assert get_chosen_name(1) == "and-single"
    assert tried_names == ["and-single", "popcount"]


def test_fastest_kernel_is_chosen_and_results_are_cached_by_driver(emulate, monkeypatch):
    emulate(cupy := emulator.Cupy(90))
    rates = {"and-batch": TrialResult(9e6), "popcount": TrialResult(2e6)}
    tried_names = patch_trials(monkeypatch, rates)

    assert (get_chosen_name(1), get_chosen_name(2)) == ("popcount", "and-batch")
    assert tried_names == ["wgmma-batch", "wide", "and-batch", "and-single", "popcount"]
    cupy.cuda.runtime.driverGetVersion = lambda: 13010
    get_chosen_name(1)
    assert len(tried_names) == 10


def test_failure_is_remembered_and_logged_as_a_warning(emulate, monkeypatch, gallery, caplog):
    emulate(emulator.Cupy(90))
    patch_trials(monkeypatch, {"wgmma-batch": TrialResult(0, "it faulted")})
    get_chosen_name(4)
    tried_names = patch_trials(monkeypatch, {"wgmma-batch": TrialResult(1e9)})
    caplog.clear()

    assert (get_chosen_name(4), tried_names) == ("wide", [])
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert "it faulted" in caplog.text


def test_compiler_error_is_not_remembered(emulate, monkeypatch):
    def reject_wgmma(source, capability):
        if "count_wgmma" in source.file_stems:
            raise gs.DeviceError("NVRTC cannot compile")
        return source.text.encode(), ""

    emulate(emulator.Cupy(90))
    with monkeypatch.context() as patch:
        patch.setattr(cuda.compiler, "compile_cubin", reject_wgmma)
        assert get_chosen_name(4) == "and-batch"

    assert get_chosen_name(4) == "wgmma-batch"


def test_launch_size_follows_the_kernel_in_use(emulate, monkeypatch):
    emulate(emulator.Cupy(80))
    failure = TrialResult(0, "it faulted")
    patch_trials(monkeypatch, {"and-batch": failure, "and-single": failure})

    ready = Ready(cuda.CudaBackend(), Matcher(ENROLLED.layout), ENROLLED[:4])

    assert ready.most_rows * 4 == 1e6 / 10, "a tenth of a second of the popcount kernel"


def test_environment_variable_selects_a_kernel_or_is_rejected(emulate, monkeypatch, gallery):
    emulate(emulator.Cupy(90))
    monkeypatch.setenv(choice.KERNEL_VARIABLE, "int8-batch")
    assert get_chosen_name(1) == get_chosen_name(9) == "int8-batch"

    monkeypatch.setenv(choice.KERNEL_VARIABLE, "fastest")
    with pytest.raises(gs.InputError, match=r"GPUSEARCH_CUDA_KERNEL must be one of .*popcount"):
        gs.Searcher(gallery)


def test_search_works_when_the_cache_is_not_writable(emulate, monkeypatch, gallery):
    emulate(emulator.Cupy(80))
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)

    assert gs.Searcher(gallery).identify(ENROLLED[3]).device == "gpu (emulator)"


def test_auto_warns_and_uses_the_cpu_when_no_kernel_works(emulate, monkeypatch, gallery, caplog):
    emulate(emulator.Cupy(75))
    patch_trials(monkeypatch, dict.fromkeys(KERNELS, TrialResult(0, "self-test failed")))

    with gs.Searcher(gallery) as searcher:
        rankings = searcher.identify(ENROLLED[0])

    assert (rankings.device, rankings[0][0].id) == ("cpu", "t0-0")
    assert "self-test" in searcher.fallback
    assert "Searching on the CPU: no kernel works" in caplog.text


def test_devices_command_reports_kernels_and_repeats_failed_trials(run, emulate, monkeypatch):
    monkeypatch.setattr(diagnostics, "ROW_COUNT", 12)
    monkeypatch.setattr(diagnostics, "RATE_SECONDS", 1e-9)
    assert "GPU: " in run("devices").out
    emulate(emulator.Cupy(80))
    patch_trials(monkeypatch, {"and-batch": TrialResult(0, "it faulted")})
    assert "and-batch    it faulted" in run("devices").out
    patch_trials(monkeypatch, {"and-batch": TrialResult(5e6)})

    stdout = run("devices").out

    assert "GPU 0: emulator, compute capability 8.0" in stdout
    assert "and-batch    self-test passed, 5.0 million pairs a second" in stdout
    assert "For batches: and-batch (the fastest that passed)" in stdout
    assert stdout.count("Search against the reference: passed") == 2
