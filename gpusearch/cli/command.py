"""Checks that run before every command: repeated options, and outputs that conflict."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from typer.core import TyperCommand, TyperOption

from gpusearch.errors import InputError

# Parameters have the same name and role in every command.
_OUTPUT_PARAMETERS = "out", "rejects", "preview"
_TEMPLATE_INPUT_PARAMETERS = "inputs", "probes"
_FILE_INPUT_PARAMETERS = "shortlists", "enroll_rejects", "fusion"
_STANDARD_STREAMS = {1: "standard output", 2: "standard error"}


class CheckedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Reject an option that takes one value and is given twice. Typer would keep the last."""
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count == 1 or not isinstance(option, TyperOption) or option.multiple:
                continue
            # Repeating a plain flag loses nothing, but --store and --no-store contradict.
            if option.secondary_opts or not option.is_flag:
                option_name = "/".join(option.opts + option.secondary_opts)
                ctx.fail(f"{option_name} takes one value, but was given {count} times")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        output_files, output_directories = dict[str, Path](), dict[str, Path]()
        for parameter in self.params:
            if parameter.name in _OUTPUT_PARAMETERS and ctx.params[parameter.name] is not None:
                outputs = output_directories if parameter.metavar == "DIR" else output_files
                outputs[parameter.opts[0]] = Path(ctx.params[parameter.name])
        if output_files or output_directories:
            _check_command_outputs(output_files, output_directories, ctx.params)
        return super().invoke(ctx)


def _check_command_outputs(
    output_files: dict[str, Path], output_directories: dict[str, Path], arguments: Mapping[str, Any]
) -> None:
    from gpusearch.outputs import check_outputs, is_same_file, is_within

    check_outputs(output_files, output_directories, input_files=_list_input_files(arguments))
    gallery_directory = arguments.get("gallery")
    for name, path in output_files.items():
        # `check_outputs` cannot detect the gallery that `enroll` is about to create.
        if gallery_directory and is_within(path, Path(gallery_directory)):
            raise InputError(f"{name} {path} is inside the gallery; give {name} another path")
        for descriptor, stream_name in _STANDARD_STREAMS.items():
            if path.exists() and is_same_file(descriptor, path.stat()):
                raise InputError(
                    f"{name} and {stream_name} are the same file, {path}; give {name} another path"
                )


def _list_input_files(arguments: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the files that the command line names, and those in its directories and manifests."""
    from gpusearch.formats.discovery import discover
    from gpusearch.formats.reading import is_input
    from gpusearch.formats.source import Source

    def list_values(parameter_names: tuple[str, ...]) -> Iterator[str]:
        for value in filter(None, map(arguments.get, parameter_names)):
            yield from value if isinstance(value, list | tuple) else [value]

    yield from map(Path, list_values(_TEMPLATE_INPUT_PARAMETERS + _FILE_INPUT_PARAMETERS))
    # The command reads a named pipe itself, and it can be read only once.
    inputs = [name for name in list_values(_TEMPLATE_INPUT_PARAMETERS) if not Path(name).is_fifo()]
    logging.disable(logging.WARNING)  # The command repeats the discovery, with its notices.
    try:
        sources = [source for source in discover(inputs, is_input) if isinstance(source, Source)]
    finally:
        logging.disable(logging.NOTSET)
    for source in sources:
        yield from filter(None, (source.path, source.mask))
