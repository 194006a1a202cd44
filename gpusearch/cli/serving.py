"""The command `serve`."""

import gc
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import gpusearch as gs
from gpusearch.cli import options
from gpusearch.cli.options import Device
from gpusearch.cli.terminal import counted, notice

if TYPE_CHECKING:
    from gpusearch.service import Tokens


def serve(
    gallery: options.GalleryPath,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    tokens: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="The tokens' file, made if need be.  [default: $GPUSEARCH_READ_TOKEN and "
            "$GPUSEARCH_WRITE_TOKEN if set, else GALLERY.tokens]",
        ),
    ] = None,
    read_only: Annotated[
        bool, Option("--read-only", help="Refuse enrolments and deletions.")
    ] = False,
    tls_cert: Annotated[
        Path | None, Option(metavar="FILE", help="Serve HTTPS with this PEM certificate.")
    ] = None,
    tls_key: Annotated[Path | None, Option(metavar="FILE", help="Its private key.")] = None,
    plain_http: Annotated[
        bool, Option("--plain-http", help="Allow HTTP beyond loopback: something else encrypts.")
    ] = False,
    reject_duplicates: Annotated[
        bool,
        Option("--reject-duplicates", help="Refuse a template that matches another subject's."),
    ] = False,
    false_alarm: Annotated[
        float | None,
        Option(help="The chance that this refuses a clean enrolment.  [default: 0.001]"),
    ] = None,
    max_body: Annotated[int, Option(min=1, metavar="MB", help="The largest request.")] = 16,
    max_requests: Annotated[
        int, Option(min=1, help="Requests under way at once. Others get the status 429.")
    ] = 256,
    score: options.Score = None,
    max_shift: options.MaxShift = None,
    min_bits: options.MinBits = None,
    device: options.DeviceOption = Device.auto,
    threads: options.Threads = None,
    memory_limit: options.MemoryLimit = None,
    cluster: options.Cluster = None,
) -> None:
    """Keep a gallery loaded, and identify, verify, enrol and delete over HTTP."""
    try:
        from gpusearch import service
    except ImportError as error:
        raise gs.InputError(str(error)) from None
    from gpusearch.search.decisions import check_decision

    if false_alarm is not None and not reject_duplicates:
        raise gs.InputError("--false-alarm is for the duplicate check; add --reject-duplicates")
    check_decision("--false-alarm", false_alarm, None, score)
    opened = gs.Gallery.open(gallery)
    limits = service.Limits(body_bytes=max_body * 10**6, requests=max_requests)
    server = service.Server(host, port, certificate=tls_cert, key=tls_key, plain_http=plain_http)
    with server:
        keys, origin = _tokens(tokens, gallery)
        read_only = read_only or keys.write is None
        if not read_only and (read_only := not os.access(gallery, os.W_OK)):
            notice(f"{gallery} cannot be written to, so enrolments and deletions will be refused.")
        searcher = gs.Searcher(
            opened,
            device=device,
            score=score,
            max_shift=max_shift,
            min_bits=min_bits,
            threads=threads,
            memory_limit=memory_limit,
            cluster=cluster,
        )
        with searcher:
            screen = None
            if reject_duplicates:
                screen = gs.DuplicateScreen(false_alarm=false_alarm, searcher=searcher)
            notice(f"Loading {counted(len(opened), 'template')}.")
            app = service.create_app(
                searcher, keys, screen=screen, limits=limits, read_only=read_only
            )
            ready = (
                f"Ready at {server.url} on the {searcher.device}"
                f"{', for reading only' if read_only else ''}. The tokens are in {origin}."
            )
            # Or the collector would walk all that is loaded, every few thousand requests.
            gc.collect()
            gc.freeze()
            try:
                server.run(app, ready=lambda: notice(ready))
            finally:
                gc.unfreeze()
    notice("Stopped.")


def _tokens(file: Path | None, gallery: Path) -> tuple["Tokens", Path | str]:
    """The tokens, and where they are kept."""
    from gpusearch.gallery.manifest import MANIFEST_NAME
    from gpusearch.gallery.ownership import assign_gallery_owner
    from gpusearch.service.tokens import READ_VARIABLE, WRITE_VARIABLE, Tokens

    if file is None and os.environ.keys() & {READ_VARIABLE, WRITE_VARIABLE}:
        return Tokens.from_variables(os.environ), "the environment"
    is_default = file is None
    # Beside the gallery and not in it, or every copy of the gallery would give them away.
    file = file or Path(f"{gallery if gallery.name.strip('.') else gallery.resolve()}.tokens")
    try:
        is_new_default = is_default and not file.exists()
        tokens = Tokens.from_file(file)
        if is_new_default:  # Or root's first run would keep the gallery's owner from serving it.
            with suppress(gs.GalleryError):
                assign_gallery_owner(file, gallery / MANIFEST_NAME)
        return tokens, file
    except OSError as error:
        remedy = f"name another file with --tokens, or set {READ_VARIABLE}"
        raise gs.InputError(f"{file}: {error.strerror}; {remedy}") from None
