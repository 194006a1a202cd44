"""Who may search, and who may also write."""

import hmac
import logging
import os
import re
import secrets
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from gpusearch import files
from gpusearch.errors import InputError
from gpusearch.outputs import check_output_file

log = logging.getLogger(__name__)

READ_VARIABLE, WRITE_VARIABLE = "GPUSEARCH_READ_TOKEN", "GPUSEARCH_WRITE_TOKEN"
_SHORTEST, _FEWEST_DISTINCT = 24, 8
_BEARER = re.compile(r"[\w.~+/-]+=*", re.ASCII)  # RFC 6750's alphabet.
_COMMENT = re.compile(r"(^|\s)#.*")  # As in a shell.


@dataclass(frozen=True)
class Tokens:
    """The `write` token can read too. Without one, nobody can change the gallery."""

    read: str = field(repr=False)
    write: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        _check("read", self.read)
        if self.write is not None:
            _check("write", self.write)
        if self.read == self.write:
            raise InputError("the read and write tokens are the same; make one for each")

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_hex(24), secrets.token_hex(24))

    @classmethod
    def from_variables(cls, variables: Mapping[str, str]) -> Self:
        if READ_VARIABLE not in variables:
            raise InputError(f"{READ_VARIABLE} is not set; the service always needs it")
        return cls(variables[READ_VARIABLE], variables.get(WRITE_VARIABLE))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read `NAME=token` lines. A file that is not there is made, with new tokens."""
        path = Path(path)
        if not path.exists():
            made = cls.generate()
            check_output_file(path, overwrite=False)
            with files.replacing(path, overwrite=False) as temporary:
                lines = f"{READ_VARIABLE}={made.read}\n{WRITE_VARIABLE}={made.write}\n"
                temporary.write_text(lines, encoding="utf-8")
            log.info("Made new tokens in %s, which only you can read.", path)
        if os.name == "posix" and path.stat().st_mode & 0o007:
            remedy = f"chmod 600 {shlex.quote(str(path))}"
            raise InputError(f"{path} is open to every user of this machine; run: {remedy}")
        try:
            return cls.from_variables(_variables(path.read_text("utf-8-sig", errors="replace")))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def rights(self, offered: bytes) -> tuple[bool, bool]:
        """Whether it may read, and whether write. The time taken tells nothing of a near miss."""
        is_read = hmac.compare_digest(offered, self.read.encode())
        is_write = self.write is not None and hmac.compare_digest(offered, self.write.encode())
        return is_read | is_write, is_write


def _check(kind: str, token: str) -> None:
    remedy = "make one with: openssl rand -hex 24"
    if len(token) < _SHORTEST or len(set(token)) < _FEWEST_DISTINCT:
        raise InputError(
            f"the {kind} token is weak: it needs {_SHORTEST} random characters or more; {remedy}"
        )
    if not _BEARER.fullmatch(token):
        raise InputError(f"the {kind} token may hold only letters, digits and -._~+/; {remedy}")


def _variables(text: str) -> dict[str, str]:
    variables = {}
    for number, line in enumerate(text.splitlines(), 1):
        if line := _COMMENT.sub("", line).strip():
            name, _, value = map(str.strip, line.removeprefix("export ").partition("="))
            if name not in (READ_VARIABLE, WRITE_VARIABLE):  # The line is not shown: it is secret.
                raise InputError(f"line {number} sets neither {READ_VARIABLE} nor {WRITE_VARIABLE}")
            variables[name] = value.strip("'\"")
    return variables
