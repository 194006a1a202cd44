"""The command: its first run, its mistakes, and its end by a signal or by `kill -9`."""

import asyncio
import http.client
import itertools
import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
from services import EYES, bearer, until

import gpusearch as gs
from benchmarks.serving import Client, samples, served
from gpusearch.service import Server, Tokens

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends signals")


@pytest.fixture
def gallery(make_gallery, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(gs.__file__).parent.parent))
    return make_gallery(EYES.templates(range(20)))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_every_acknowledged_enrolment_survives_a_kill_9(gallery):
    def enrol(server):
        with (
            closing(Client(server)) as client,
            suppress(OSError, http.client.HTTPException, ValueError),
        ):
            while True:
                client.post("/enroll", templates=samples(new := EYES.templates([next(eyes)])))
                acknowledged.append(new)

    eyes, acknowledged = itertools.count(100), []
    for enough in 10, 35:
        with served(gallery.path, "--device", "reference") as server, ThreadPoolExecutor(6) as pool:
            writers = [pool.submit(enrol, server) for _ in range(6)]
            until(lambda enough=enough: len(acknowledged) >= enough)
            server.process.kill()
        assert not any(writer.exception() for writer in writers)

    gallery.check()
    probes = gs.Templates.concatenate(acknowledged)
    with served(gallery.path, "--device", "reference") as server, closing(Client(server)) as client:
        results = client.post("/identify", templates=samples(probes), top=1)["results"]
    best = [result["candidates"][0] for result in results]
    assert [(found["id"], found["distance"]) for found in best] == [(id_, 0) for id_ in probes.ids]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_what_was_accepted_finish(gallery, number, capsys):
    body = json.dumps({"templates": samples(EYES.templates([100]))}).encode()
    with served(gallery.path, "--device", "reference") as server, closing(Client(server)) as slow:
        headers = slow.headers | {"Content-Length": str(len(body))}
        slow.request("POST", "/enroll", body[:-1], headers)
        with closing(Client(server)) as watcher:
            until(lambda: watcher.metrics()["requests_under_way"] == 1)
        server.process.send_signal(number)
        until(lambda: not is_listening(server.port))
        slow.send(body[-1:])

        assert json.load(slow.getresponse())["added"] == 1
        assert server.process.wait(60) == 0
    assert [line.split()[0] for line in capsys.readouterr().err.splitlines()] == [
        "Finishing",
        "Stopped.",
    ]
    assert len(gallery) == 21


def test_a_later_signal_stops_it_at_once(gallery):
    with served(gallery.path, "--device", "reference") as server, closing(Client(server)) as slow:
        slow.request("POST", "/enroll", b"", slow.headers | {"Content-Length": "1"})
        with closing(Client(server)) as watcher:
            until(lambda: watcher.metrics()["requests_under_way"] == 1)
        until(lambda: server.process.terminate() or server.process.poll())
        assert server.process.returncode == -signal.SIGTERM


@pytest.mark.parametrize("cause", ["option", "folder"])
def test_a_server_for_reading_only_says_so_and_hears_either_token(gallery, run, monkeypatch, cause):
    def ask(server, app, ready):
        ready()
        tokens, body = Tokens.from_file("tokens"), {"templates": samples(EYES.templates([100]))}
        options = {"base_url": "http://test", "headers": bearer(tokens.write)}
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), **options)

        async def both():
            return [await client.post(path, json=body) for path in ("/identify", "/enroll")]

        found, refused = asyncio.run(both())
        assert (found.status_code, refused.status_code) == (200, 403)
        assert "for reading only" in refused.text

    monkeypatch.setattr(Server, "run", ask)
    if cause == "folder":  # Permissions would not stop root.
        monkeypatch.setattr(os, "access", lambda _, mode: mode != os.W_OK)
    options = "--port", 0, "--tokens", "tokens", *["--read-only"] * (cause == "option")
    said = run("serve", gallery.path, "--device", "reference", *options).err

    assert "for reading only" in said
    assert ("cannot be written to" in said) == (cause == "folder")


def test_mistakes_are_one_line(gallery, run, monkeypatch):
    def error(*options):
        (line,) = run("serve", gallery.path, "--port", 0, *options, status=1).err.splitlines()
        return line

    assert "--reject-duplicates" in error("--false-alarm", 0.1)
    assert "--plain-http" in error("--host", "0.0.0.0")
    assert "--tls-cert" in error("--tls-key", "key.pem")
    assert "cert.pem: No such file" in error("--tls-cert", "cert.pem")
    assert "another file with --tokens" in error("--tokens", "no/such/folder")
    monkeypatch.setenv("GPUSEARCH_WRITE_TOKEN", "secret")
    assert "GPUSEARCH_READ_TOKEN is not set" in error()

    monkeypatch.delattr(gs, "service")
    monkeypatch.delitem(sys.modules, "gpusearch.service")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install '.[serve]'" in error()
