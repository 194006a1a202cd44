"""What a search does when a GPU hangs or faults, or its driver or CuPy is unusable."""

import logging
import sys
import threading

import emulator
import pytest
from helpers import brute_force, measures, random_templates

import gpusearch as gs
from gpusearch.backends import cuda

ENROLLED = random_templates(20)


@pytest.fixture(name="gallery")
def create_gallery(make_gallery):
    return make_gallery(ENROLLED)


@pytest.fixture(name="set_driver_presence")
def create_driver_switch(monkeypatch):
    def set_driver_presence(is_present):
        monkeypatch.setattr(cuda.device, "_has_driver", lambda: is_present)

    return set_driver_presence


@pytest.mark.parametrize("device_option", ["auto", "gpu"])
def test_hung_gpu_times_out(emulate, monkeypatch, gallery, device_option):
    emulate(cupy := emulator.Cupy(80))
    monkeypatch.setattr(cuda.device, "TIMEOUT_SECONDS", 0.05)

    with gs.Searcher(gallery, device=device_option) as searcher:
        searcher.identify(ENROLLED[0])
        cupy.device.is_hung = True
        if device_option == "auto":
            rankings = searcher.identify(ENROLLED[1], k=20)
            assert rankings.device == "cpu"
            assert measures(rankings) == brute_force(ENROLLED, ENROLLED[1])
            return
        for _ in range(2):
            cupy.calls.clear()
            with pytest.raises(gs.DeviceError, match=r"did not finish a scan within 0\.05 s"):
                searcher.identify(ENROLLED[1])
        assert not cupy.calls, "nothing more is sent to a hung GPU"


def test_service_reports_a_hung_gpu_with_status_503(emulate, monkeypatch, start):
    emulate(cupy := emulator.Cupy(80))
    monkeypatch.setattr(cuda.device, "TIMEOUT_SECONDS", 0.05)
    templates = gs.Population().templates(range(4))
    service = start(templates, device="gpu")
    service.post("/identify", templates[0])

    cupy.device.is_hung = True

    assert "did not finish" in service.post("/identify", templates[0], status=503)["error"]
    health = service.client.get("/health")
    assert (health.status_code, health.json()["status"]) == (503, "failing")


def test_fault_during_a_search_is_an_error_and_not_a_timeout(emulate, gallery):
    emulate(
        emulator.Cupy(
            80,
            edit_source=lambda source: source.replace(
                "u32 capacity, k;", "u32 capacity, k, extra;"
            ),
        )
    )

    with pytest.raises(gs.DeviceError, match="LaunchFailure"):
        gs.Searcher(gallery, device="gpu").identify(ENROLLED[0])
    assert gs.Searcher(gallery).identify(ENROLLED[0]).device == "cpu"


def test_failed_upload_leaves_no_thread_behind(emulate, gallery, monkeypatch):
    def raise_launch_failure(*_):
        raise RuntimeError("cudaErrorLaunchFailure")

    emulate(emulator.Cupy(90))
    monkeypatch.setattr(emulator.DeviceArray, "set", raise_launch_failure)
    initial_threads = set(threading.enumerate())

    with pytest.raises(gs.DeviceError) as error_info:
        gs.Searcher(gallery, device="gpu").refresh()
    assert error_info.traceback
    for thread in set(threading.enumerate()) - initial_threads:
        thread.join(timeout=10)
    assert set(threading.enumerate()) <= initial_threads


def test_lost_gpu_can_still_be_closed(emulate, gallery, monkeypatch):
    def raise_launch_failure(_):
        raise RuntimeError("cudaErrorLaunchFailure")

    emulate(emulator.Cupy(80))
    with gs.Searcher(gallery, device="gpu") as searcher:
        monkeypatch.setattr(emulator.Device, "use", raise_launch_failure)
        with pytest.raises(gs.DeviceError, match="Launch"):
            searcher.identify(ENROLLED[0])
    assert gs.Searcher(gallery).identify(ENROLLED[0]).device == "cpu"


@pytest.mark.parametrize("capability", [60, 70])
def test_old_gpu_under_cuda_13_is_told_to_use_the_cuda12_extra(emulate, gallery, capability):
    emulate(emulator.Cupy(capability))

    with pytest.raises(gs.DeviceError, match=r"CUDA 13 does not support .*\[cuda12\]"):
        gs.Searcher(gallery, device="gpu")


@pytest.mark.parametrize(
    ("status", "has_driver", "expected_warning"),
    [(35, True, "driver is too old"), (35, False, ""), (100, True, ""), (999, False, "nvidia-smi")],
)
def test_only_a_gpu_that_is_present_but_unusable_causes_a_warning(
    emulate, gallery, caplog, set_driver_presence, status, has_driver, expected_warning
):
    def raise_driver_error():
        raise emulator.CudaError(status, "cudaError: details")

    emulate(cupy := emulator.Cupy(80))
    cupy.cuda.runtime.getDeviceCount = raise_driver_error
    set_driver_presence(has_driver)

    with caplog.at_level(logging.INFO):
        assert gs.Searcher(gallery).device == "cpu"

    assert [record.levelname for record in caplog.records] == ["WARNING"] * bool(expected_warning)
    assert expected_warning in caplog.text


@pytest.mark.parametrize("has_driver", [False, True])
def test_advice_to_install_cupy_is_given_only_where_there_is_a_gpu(
    gallery, monkeypatch, caplog, set_driver_presence, has_driver
):
    monkeypatch.setitem(sys.modules, "cupy", None)
    set_driver_presence(has_driver)

    with caplog.at_level(logging.INFO):
        assert gs.Searcher(gallery).device == "cpu"
    with pytest.raises(gs.DeviceError) as error_info:
        gs.Searcher(gallery, device="gpu")

    assert ("pip install" in caplog.text) == ("pip install" in str(error_info.value)) == has_driver
    assert ("no NVIDIA GPU" in str(error_info.value)) != has_driver
