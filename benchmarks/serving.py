"""`gpusearch serve` in a process of its own, and a client that takes little time from it."""

import base64
import http.client
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gpusearch as gs
from gpusearch.service.tokens import READ_VARIABLE, WRITE_VARIABLE, Tokens


@dataclass
class Served:
    process: subprocess.Popen[str]
    port: int
    tokens: Tokens


@contextmanager
def served(gallery: Path, *options: str) -> Iterator[Served]:
    tokens = Tokens.generate()
    variables = os.environ | {READ_VARIABLE: tokens.read, WRITE_VARIABLE: str(tokens.write)}
    command = [sys.executable, "-m", "gpusearch", "serve", str(gallery), "--port", "0", *options]
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (ready := re.search(r"Ready at http://127.0.0.1:(\d+)", said)):
                said += (line := process.stderr.readline())
                if not line:
                    raise RuntimeError(f"the server did not start: {said}")
            yield Served(process, int(ready[1]), tokens)
        finally:
            process.terminate()
            print(process.stderr.read(), end="", file=sys.stderr)


class Client(http.client.HTTPConnection):
    """One connection, for one thread."""

    def __init__(self, server: Served) -> None:
        super().__init__("127.0.0.1", server.port, timeout=120)
        self.headers = {
            "Authorization": f"Bearer {server.tokens.write}",
            "Content-Type": "application/json",
        }

    def post(self, path: str, **body: Any) -> dict[str, Any]:
        """Any status but 200 is an error, unless the server asks for another try."""
        while True:
            self.request("POST", path, json.dumps(body).encode(), self.headers)
            response = self.getresponse()
            answer = json.load(response)
            if response.status == 200:
                return answer
            if not response.getheader("Retry-After"):
                raise RuntimeError(f"{path} gave {response.status}: {answer}")

    def metrics(self) -> dict[str, float]:
        """Those without labels."""
        self.request("GET", "/metrics", headers=self.headers)
        found = re.findall(r"^(\w+) (\S+)$", self.getresponse().read().decode(), re.MULTILINE)
        return {name.removeprefix("gpusearch_"): float(value) for name, value in found}


def samples(templates: gs.Templates) -> list[dict[str, str]]:
    """As a request holds them."""

    def text(packed: Any) -> str:
        return base64.b64encode(packed[: templates.layout.packed_bytes]).decode()

    labels = zip(templates.ids, templates.subjects, templates.eyes, strict=True)
    return [
        {"id": name, "subject": subject, "eye": eye, "code": text(code), "mask": text(mask)}
        for (name, subject, eye), code, mask in zip(
            labels, templates.codes, templates.masks, strict=True
        )
    ]
