"""A real server in a thread of the test's own process, on a free port of loopback."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx

import gpusearch as gs
from benchmarks.serving import samples
from gpusearch.answers import ranking_record
from gpusearch.service import Limits, Server, Tokens, create_app

TOKENS = Tokens.generate()
EYES = gs.Population("short")


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def records(found):
    return [ranking_record(ranking) | {"generation": found.generation} for ranking in found]


class Service:
    def __init__(self, searcher, server, client, pool):
        self.searcher, self.gallery = searcher, searcher.gallery
        self.server, self.client, self.pool = server, client, pool

    def post(self, path, templates=None, *, status=200, files=None, **fields):
        """As JSON or, with files, as a form. Returns the answer."""
        if templates is not None:
            fields["templates"] = templates if isinstance(templates, list) else samples(templates)
        if files is None:
            response = self.client.post(path, json=fields)
        else:
            response = self.client.post(path, data=fields, files=[("file", f) for f in files])
        assert response.status_code == status, response.text
        return response.json()

    def later(self, *arguments, **fields):
        """`post` from another thread."""
        return self.pool.submit(self.post, *arguments, **fields)

    def metric(self, name):
        lines = self.client.get("/metrics").text.splitlines()
        return next(
            float(line.split()[1]) for line in lines if line.startswith(f"gpusearch_{name} ")
        )

    def wait_for(self, requests):
        until(lambda: self.metric("requests_under_way") == requests)

    def connect(self, head=None, *, token=TOKENS.write, path="/identify"):
        """A bare connection that has sent a request's headers, if any are given."""
        connection = socket.create_connection(
            (self.client.base_url.host, self.client.base_url.port)
        )
        connection.settimeout(60)
        if head is not None:
            lines = f"POST {path} HTTP/1.1", "Host: x", f"Authorization: Bearer {token}", head
            connection.sendall(
                "\r\n".join([*lines, "Content-Type: application/json\r\n\r\n"]).encode()
            )
        return connection


@contextmanager
def held(monkeypatch, owner, name):
    """Calls wait until the block ends. Yields their arguments so far."""
    calls, usual, released = [], getattr(owner, name), threading.Event()

    def waiting(*arguments, **options):
        calls.append(arguments)
        assert released.wait(60)
        return usual(*arguments, **options)

    monkeypatch.setattr(owner, name, waiting)
    try:
        yield calls
    finally:
        released.set()


@contextmanager
def starter(make_gallery):
    """Yields a function that serves a gallery or some templates, by default 40 synthetic eyes."""
    with ExitStack() as stack:

        def start(
            enrolled=None, *, limits=None, screened=False, tokens=TOKENS, tls=None, **options
        ):
            gallery = enrolled
            if not isinstance(gallery, gs.Gallery):
                gallery = make_gallery(EYES.templates(range(40)) if enrolled is None else enrolled)
            searcher = stack.enter_context(gs.Searcher(gallery, **{"device": "cpu"} | options))
            screen = gs.DuplicateScreen(searcher=searcher) if screened else None
            app = create_app(searcher, tokens, screen=screen, limits=Limits(**limits or {}))
            server, ready = stack.enter_context(Server(port=0, **tls or {})), threading.Event()
            client = httpx.Client(
                base_url=server.url,
                headers=bearer(tokens.write or tokens.read),
                timeout=60,
                trust_env=False,
                verify=False,  # Loading the authorities would take longer than most tests.
            )
            pool = stack.enter_context(ThreadPoolExecutor(64))
            running = pool.submit(server.run, app, ready=ready.set)
            stack.callback(running.result)
            stack.callback(server.stop)
            assert ready.wait(60)
            return Service(searcher, server, stack.enter_context(client), pool)

        yield start
