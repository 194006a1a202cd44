"""Options that a mode of a command would otherwise ignore."""

from collections.abc import Collection, Iterator

from typer import Context

from gpusearch.errors import InputError


def reject_other_options(context: Context, allowed_names: Collection[str], mode: str) -> None:
    """Raise InputError if a parameter outside `allowed_names` was given with the option `mode`."""
    for name, flags in _list_explicit_options(context):
        if name not in allowed_names:
            raise InputError(f"{flags} does not go with {mode}; leave out one of them")


def reject_dependent_options(context: Context, names: Collection[str], requirement: str) -> None:
    """Raise InputError if a parameter among `names` was given. Call it if `requirement` was not."""
    for name, flags in _list_explicit_options(context):
        if name in names:
            raise InputError(f"{flags} has no effect without {requirement}")


def _list_explicit_options(context: Context) -> Iterator[tuple[str, str]]:
    for parameter in context.command.params:
        source = context.get_parameter_source(str(parameter.name))
        if source and source.name == "COMMANDLINE":
            yield str(parameter.name), "/".join(parameter.opts + parameter.secondary_opts)
