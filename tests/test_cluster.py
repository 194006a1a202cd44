"""Clusters. The cases that need a real Ray are in `cluster_cases.py`, and run in a namespace."""

import importlib.util
import json
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import emulator
import numpy as np
import pytest
from helpers import random_templates, require
from test_scaling import QUICK, launched  # noqa: F401

import gpusearch as gs
from benchmarks import loopback
from gpusearch.cluster.seats import seats
from gpusearch.scaling.machine import watching_memory
from gpusearch.scoring import RULES, Matcher


@pytest.mark.parametrize("chosen", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_on_a_real_ray(chosen):
    require(importlib.util.find_spec("ray"), "clusters need the extra `ray`")
    reason = loopback.why_not_isolated()
    require(not reason, f"Ray is only started in a network namespace: {reason}")
    cases = Path(__file__).with_name("cluster_cases.py")
    line = sys.executable, "-m", "pytest", str(cases), "-m", chosen, "-p", "no:cacheprovider"
    ran = loopback.run_isolated(
        line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=1200
    )
    print(ran.stdout.decode())
    assert ran.returncode == 0


def node(address, cpus, gpus=0, *, alive=True):
    resources = {name: count for name, count in {"CPU": cpus, "GPU": gpus}.items() if count}
    return {
        "NodeID": address,
        "NodeManagerAddress": address,
        "Alive": alive,
        "Resources": resources,
    }


@pytest.mark.parametrize(
    ("device", "threads", "expected"),
    [
        ("auto", None, [("a", "cpu", 8, 0, 0), ("b", "gpu", 2, 0, 1), ("b", "gpu", 2, 0, 1)]),
        ("gpu", 1, [("b", "gpu", 1, 1, 1)] * 2),
        ("cpu", 6, [("a", "cpu", 6, 6, 0), ("b", "cpu", 5, 5, 0)]),
    ],
)
def test_a_worker_for_each_card_or_each_node_without(device, threads, expected):
    nodes = node("head", 0, 1), node("b", 5.0, 2.0), node("a", 8.0), node("gone", 4.0, alive=False)
    assert [
        (s.node, s.device, s.threads, s.cpus, s.gpus) for s in seats(nodes, device, threads, None)
    ] == expected


def test_cards_share_too_few_cpus_and_a_head_alone_is_refused():
    assert [(s.cpus, s.threads) for s in seats([node("a", 2, 3)], "auto", 1, None)] == [
        (0.666, 1)
    ] * 3
    with pytest.raises(gs.ClusterError, match="no node with CPUs; add one"):
        seats([node("head", 0)], "auto", None, None)


@pytest.fixture
def refusal(run, make_gallery, monkeypatch):
    """The one line that `--cluster` is refused with, before Ray is asked to connect."""
    gallery = make_gallery(templates := random_templates(3))
    gs.write_templates("probes.h5", templates)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: False))

    def refusal(address):
        ran = run("identify", gallery.path, "probes.h5", "--cluster", address, status=1)
        assert (ran.out, ran.err.count("\n")) == ("", 1)
        return ran.err

    return refusal


@pytest.mark.parametrize("address", ["local", "", "head", "ray://head:10001", ":6379", "head:0"])
def test_only_an_address_is_given_to_ray(refusal, address, monkeypatch):
    assert "must be the HOST:PORT" in refusal(address)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert "must be the HOST:PORT" in refusal("auto")


def test_an_unreachable_head_is_reported_at_once(refusal, monkeypatch):
    refused = mock.Mock(side_effect=ConnectionRefusedError(111, "Connection refused"))
    monkeypatch.setattr(socket, "create_connection", refused)
    assert "cannot reach head:6379 (Connection refused); check" in refusal("head:6379")


def test_the_missing_extra_is_named(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "in the clone, run: pip install '.[ray]'" in refusal("head:6379")


@pytest.mark.parametrize("score", RULES)
def test_a_matcher_travels_with_its_settings(score):
    sent = Matcher(random_templates(1).layout, score=score, max_shift=3, min_bits=17)
    np.testing.assert_equal(vars(pickle.loads(pickle.dumps(sent))), vars(sent))


@pytest.mark.usefixtures("launched")
def test_a_scale_journal_of_the_last_release_resumes(tmp_path, monkeypatch):
    first = gs.scale(tmp_path, sizes=[100], keep=True, **QUICK)
    path, manifest = (
        tmp_path / "journal/conditions.json",
        tmp_path / "journal/gallery/manifest.json",
    )
    conditions, made = json.loads(path.read_text()), manifest.read_bytes()
    del conditions["cluster"], conditions["memory_limit"]
    conditions["versions"]["gpusearch"] = "0.2.0"
    path.write_text(json.dumps(conditions))
    monkeypatch.setattr(gs, "__version__", "0.3.0")

    assert gs.scale(tmp_path, sizes=[100], keep=True, **QUICK).timings == first.timings
    assert manifest.read_bytes() == made
    with pytest.raises(gs.InputError, match="differs in its memory-limit"):
        gs.scale(tmp_path, sizes=[100], memory_limit="1GB", **QUICK)


@pytest.mark.usefixtures("launched")
def test_scale_keeps_to_a_memory_limit(run):
    flags = "--size", 100, "--mates", 20, "--seconds", 1e-6, "--batch", 2, "--memory-limit", "1MB"
    ran = run("scale", *flags)
    assert "do not fit the memory limit" in ran.err
    assert "Memory is that of one process." in " ".join(ran.out.split())
    assert "memory limit 0.001 GB" in Path("scale/report.html").read_text(encoding="utf-8")


def test_card_memory_is_that_of_all_cards(emulate, make_gallery):
    emulate(cupy := emulator.Cupy(80, device_count=2))
    gallery = make_gallery(templates := random_templates(40), shard_rows=10)
    with gs.Searcher(gallery, device="gpu") as searcher:
        with watching_memory(searcher.refresh().fleet) as peak:
            searcher.identify(templates[0])
        each = [device.total_bytes() for device in cupy.devices]
    assert min(each) > 0
    assert peak.card == sum(each)
