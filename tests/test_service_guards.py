"""Tokens, limits, stalled clients, and what must never be returned, logged or opened."""

import asyncio
import io
import json
import logging
import shutil
import subprocess
import tempfile
import zipfile
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from fastapi import FastAPI
from helpers import random_templates, require
from PIL import Image
from scipy.io import savemat
from services import EYES, TOKENS, bearer, held, samples, until

import gpusearch as gs
from gpusearch.service import Limits, Server, Tokens, create_app, description

PROBE = EYES.templates([3], sample=1)


def status_of(connection):
    with connection:
        return int(connection.recv(1 << 16).split()[1])


def test_everything_needs_a_token_and_writing_its_own(start):
    service = start()
    del service.client.headers["Authorization"]
    wrong = {}, bearer(TOKENS.read[:-1]), bearer(TOKENS.read + "0"), {"Authorization": TOKENS.read}
    for name, (body, _) in [*description.OPERATIONS.items(), ("unknown", (None, None))]:
        for headers in *wrong, {b"Authorization": b"Bearer \xe9"}:
            response = service.client.request(
                "POST" if body else "GET", f"/{name}", headers=headers
            )
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")

    service.client.headers.update(bearer(TOKENS.read))
    service.post("/identify", PROBE)
    # No body is ever sent, so none was waited for.
    assert status_of(service.connect("Content-Length: 100", token="wrong")) == 401
    for path in "/enroll", "/delete":
        assert (
            status_of(service.connect("Content-Length: 100", token=TOKENS.read, path=path)) == 403
        )
    refused = start(tokens=Tokens(TOKENS.read)).post("/enroll", PROBE, status=403)
    assert "for reading only" in refused["error"]


def test_mounted_in_another_application_it_guards_the_same(make_gallery):
    async def statuses():
        transport = httpx.ASGITransport(outer)
        async with httpx.AsyncClient(transport=transport, base_url="http://test/iris") as client:
            asked = {"json": {"templates": samples(PROBE)}, "headers": bearer(TOKENS.read)}
            responses = [await client.post(path, **asked) for path in ("/identify", "/enroll")]
            responses += [await client.get(path) for path in ("/health", "/docs")]
        return [response.status_code for response in responses]

    with gs.Searcher(make_gallery(PROBE), device="cpu") as searcher:
        (outer := FastAPI()).mount("/iris", create_app(searcher, TOKENS))
        assert asyncio.run(statuses()) == [200, 403, 401, 200]


@pytest.mark.parametrize(
    ("tokens", "said"),
    [
        (["secret"], "read token is weak"),
        ([TOKENS.read, "ab" * 30], "write token is weak"),
        ([TOKENS.read, ""], "write token is weak"),
        ([TOKENS.read + "\n"], "only letters"),
        ([TOKENS.read, TOKENS.read], "the same"),
    ],
)
def test_poor_tokens_are_refused(tokens, said):
    with pytest.raises(gs.InputError, match=said) as raised:
        Tokens(*tokens)
    assert TOKENS.read not in str(raised.value) + repr(TOKENS)


def test_a_tokens_file_is_made_private_and_kept(tmp_path):
    made = Tokens.from_file(path := tmp_path / "people.tokens")
    assert Tokens.from_file(path) == made != Tokens.from_file(tmp_path / "other")
    assert path.stat().st_mode & 0o077 == 0

    path.write_bytes(
        f'\ufeff# Ours\r\n\r\nexport GPUSEARCH_READ_TOKEN = "{made.read}" # May\r\n'.encode()
    )
    assert Tokens.from_file(path) == Tokens(made.read)
    path.write_text(made.read)
    with pytest.raises(gs.InputError, match="line 1 sets neither") as raised:
        Tokens.from_file(path)
    assert made.read not in str(raised.value)
    path.chmod(0o644)
    with pytest.raises(gs.InputError, match="chmod 600"):
        Tokens.from_file(path)


def test_plain_http_stays_on_loopback():
    with pytest.raises(gs.InputError, match="--tls-cert"):
        Server("0.0.0.0", 0)
    with Server(port=0) as server, pytest.raises(gs.InputError, match="another --host or --port"):
        Server(port=httpx.URL(server.url).port)


def test_https(start, tmp_path):
    require(shutil.which("openssl"), "making a certificate needs openssl")
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out cert"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)

    service = start(tls={"certificate": tmp_path / "cert", "key": tmp_path / "key"})

    assert service.server.url.startswith("https://")
    assert service.post("/identify", PROBE)["results"]
    with pytest.raises(gs.InputError, match="not a certificate and its key"):
        Server(port=0, certificate=tmp_path / "cert")


def test_too_much_is_a_413(start):
    service = start(limits={"body_bytes": 1000})
    assert status_of(service.connect("Content-Length: 1001")) == 413
    unending = service.connect("Transfer-Encoding: chunked")
    unending.sendall(b"300\r\n%b\r\n" % bytes(0x300) * 2)
    assert status_of(unending) == 413
    service.post("/identify", PROBE)

    service = start(EYES.templates(range(1100)), score="sqrt")
    service.post("/identify", [{}] * 1025, status=413)
    service.post("/identify", files=[("a.png", b"")] * 1025, status=413)
    service.post("/identify", files=[("a.ndjson", b"{}\n" * 1025)], status=413)
    service.post("/identify", files=[("a.json", b"[" * 300_000)], status=413)
    service.post("/identify", junk=[0] * 300_000, status=413)
    service.post("/identify", samples(PROBE) * 21, top=1000, status=413)
    error = service.post("/identify", PROBE, all_matches=True, threshold=1, status=413)["error"]
    assert "over 1,000 matches" in error
    until(lambda: service.metric("held_bytes") == 0)


def test_overload_is_a_429_while_health_still_answers(start, monkeypatch):
    service = start(limits={"requests": 3})
    with held(monkeypatch, service.searcher, "identify"):
        accepted = [service.later("/identify", PROBE) for _ in range(3)]
        service.wait_for(3)
        response = service.client.post("/identify", json={"templates": samples(PROBE)})
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert service.client.get("/health").status_code == 200
    assert all(answer.result()["results"] for answer in accepted)


def test_bytes_under_way_are_bounded_and_given_back(start, monkeypatch):
    monkeypatch.setattr(Limits, "held_bytes", 100_000)
    service = start(limits={"patience": 600})
    with service.connect("Content-Length: 200000") as stalled:
        stalled.sendall(b" " * 99_900)
        until(lambda: service.metric("held_bytes") == 99_900)
        service.post("/identify", PROBE, status=429)
    service.wait_for(0)
    service.post("/identify", PROBE)


def test_stalled_clients_lose_their_places(start):
    service = start(limits={"patience": 0.2})
    in_body, silent, in_headers = (
        service.connect("Content-Length: 100"),
        *(service.connect() for _ in "ab"),
    )
    refused = service.connect("Content-Length: 100", token="wrong")
    in_headers.sendall(b"POST /identify HTTP/1.1\r\nHost")
    assert refused.recv(1 << 16).startswith(b"HTTP/1.1 401")
    refused.sendall(b"x")  # Which ends Uvicorn's own wait.

    assert status_of(in_body) == 408
    for connection in silent, in_headers, refused:
        with connection:
            until(lambda connection=connection: not connection.recv(1 << 16))


def test_an_answer_that_is_never_read_is_given_up(start, caplog):
    long_ids = [f"{number:01000}" for number in range(1000)]
    service = start(EYES.templates(range(1000)).with_labels(ids=long_ids), limits={"patience": 0.3})
    body = json.dumps({"templates": samples(PROBE) * 15, "top": 1000}).encode()
    with service.connect(f"Content-Length: {len(body)}") as deaf:
        deaf.sendall(body)
        assert deaf.recv(12) == b"HTTP/1.1 200"
        service.client.headers["Connection"] = "close"  # Or it might be closed just as it is used.
        service.wait_for(0)

    with service.connect(f"Content-Length: {len(body)}") as gone:
        gone.sendall(body)
        assert gone.recv(12) == b"HTTP/1.1 200"
    service.wait_for(0)
    assert not caplog.records


def test_idle_connections_lock_nobody_out(start, monkeypatch):
    monkeypatch.setattr(Limits, "connections", 4)
    service = start(limits={"patience": 600})
    with ExitStack() as stack:
        first, *_ = [stack.enter_context(service.connect()) for _ in range(8)]
        service.post("/identify", PROBE)
        assert first.recv(1) == b""


def test_uploads_open_no_file_and_write_none(start, tmp_path, monkeypatch):
    service = start()
    gs.write_templates(there := tmp_path / "there.npz", PROBE)
    gs.write_templates(hdf5 := tmp_path / "there.h5", PROBE)
    Image.new("L", (1280, 1)).save(usit := io.BytesIO(), "PNG")
    monkeypatch.setattr(tempfile, "TemporaryFile", None)
    monkeypatch.setattr("gpusearch.formats.masks._find_mask_files", None)
    for said, name, content in [
        ("can be uploaded", "manifest.csv", f"path\n{there}\n".encode()),
        ("can be uploaded", "probes.h5", hdf5.read_bytes()),
        ("not a readable .npz", str(there), b""),
        ("not a PNG", "../a_code.bmp", bytes(2_000_000)),
        ("mask would be another file", "usit.png", usit.getvalue()),
    ]:
        answer = service.post("/identify", files=[(name, content)], encoder="usit-lg", status=422)
        assert said in answer["error"]


def test_bombs_are_refused_by_their_headers(start, monkeypatch):
    def archive(size, method):
        with zipfile.ZipFile(file := io.BytesIO(), "w", method, compresslevel=1) as zipped:
            zipped.writestr("padding", bytes(size))
        return [("bomb.npz", file.getvalue())]

    service = start()
    monkeypatch.setattr(zipfile.ZipFile, "testzip", None)
    service.post("/identify", files=archive(70_000_000, zipfile.ZIP_DEFLATED), status=413)
    assert (
        "savez"
        in service.post("/identify", files=archive(1, zipfile.ZIP_BZIP2), status=422)["error"]
    )
    tiny = np.zeros((1_000_000, 1, 1), bool)
    np.savez_compressed(file := io.BytesIO(), codes=tiny, masks=tiny)
    service.post("/identify", files=[("many.npz", file.getvalue())], status=413)
    Image.new("1", (6000, 6000)).save(file := io.BytesIO(), "PNG")
    error = service.post("/identify", files=[("wide.png", file.getvalue())], status=422)["error"]
    assert "25,000,000 pixels" in error


def test_damaged_uploads_are_the_clients_fault(start, tmp_path):
    enrolled, random = (
        random_templates(2, (16, 2, 2, 2), encoder="open-iris"),
        np.random.default_rng(0),
    )
    service = start(enrolled)
    for name in "t.npz", "t.json", "t.ndjson":
        gs.write_templates(tmp_path / name, enrolled)
    savemat(tmp_path / "t.mat", {"template": np.eye(4), "mask": np.eye(4)}, do_compression=True)
    for name in "t.png", "t.tif", "t.jpg":
        Image.new("I;16" if name == "t.tif" else "L", (8, 8)).save(tmp_path / name)
    for path in sorted(tmp_path.glob("t.*")):
        for _ in range(15):
            data = np.fromfile(path, np.uint8)
            data[random.integers(len(data), size=2)] = random.integers(256, size=2)
            content = data[: random.choice([len(data), random.integers(len(data))])].tobytes()
            response = service.client.post("/identify", files={"file": (path.name, content)})
            assert response.status_code in (200, 413, 422), (path.name, response.text)


def test_no_bits_token_or_id_is_logged_and_no_bits_are_returned(start, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.ERROR, "httpx"), caplog.set_level(logging.ERROR, "httpcore")
    service, (good,) = start(), samples(PROBE.with_labels(ids=["private-id"]))
    code, texts = good["code"], []
    for path in "/identify", "/verify", "/enroll", "/delete":
        for body in (
            {"templates": [good]},
            {"templates": good},
            {"templates": [code]},
            {"templates": [good | {"mask": [code]}]},
            {"templates": [good | {"code": code[:-4]}]},
            {"templates": [good | {"code": code + "!"}]},
            {"templates": [good | {"image": code}]},
            {"templates": [{"id": "x", "image": code}]},
            {"templates": [good | {"iris": code}], "top": code},
            {code: code},
        ):
            texts.append(service.client.post(path, json=body).text)
        for kind in "application/json", "multipart/form-data; boundary=x":
            cut = json.dumps({"templates": [good]})[:-9]
            texts.append(
                service.client.post(path, content=cut, headers={"Content-Type": kind}).text
            )
    service.client.get(f"/private-id?token={TOKENS.read}")
    metrics = service.client.get("/metrics").text

    assert "unexpected" not in "".join(texts)
    assert code[:25] not in "".join(texts)
    logged = caplog.text + "".join(capfd.readouterr()) + metrics
    assert [s for s in (code[:25], "private-id", TOKENS.read, TOKENS.write) if s in logged] == []
    assert 'gpusearch_requests_total{path="other",status="422"} 1.0' in metrics


def test_the_environment_cannot_turn_on_telemetry(start, monkeypatch):
    monkeypatch.setenv("FASTAPI_OTEL_AUTO_CONFIGURE", "true")
    # Were it obeyed, FastAPI would refuse to start with this exporter.
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "unknown")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "nowhere")
    assert start().post("/identify", PROBE)["results"]
