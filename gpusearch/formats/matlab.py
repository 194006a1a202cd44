"""MATLAB files, which Masek's encoder and HDBIF both write."""

from typing import Any, BinaryIO

from gpusearch.errors import InputError
from gpusearch.formats import hdbif, masek, mat5
from gpusearch.formats.source import Source
from gpusearch.templates import Templates

_KINDS = {("template", "mask"): masek.from_matlab, ("codePol", "maskPol"): hdbif.from_matlab}
_NAMES = [name for pair in _KINDS for name in pair]


def read(source: Source) -> Templates:
    source.check_unused_columns()
    with source.open() as file:
        try:
            variables = _load(file)
        except InputError:
            raise
        except Exception as error:  # A damaged file raises a dozen kinds.
            raise InputError(f"it is not a readable MATLAB file ({error})") from error
    for (code, mask), convert in _KINDS.items():
        if code in variables and mask in variables:
            source.report_unused_keys(variables.keys() - {code, mask, ""})
            return convert(source, variables[code], variables[mask])
    raise InputError(
        "it has neither Masek's 'template' and 'mask' nor HDBIF's 'codePol' and 'maskPol'"
    )


def _load(file: BinaryIO) -> dict[str, Any]:
    from scipy.io.matlab import loadmat, matfile_version

    generation, _ = matfile_version(file)
    if generation == 2:
        raise InputError("it is a MATLAB 7.3 file; save it again with -v7")
    return mat5.load(file, _NAMES) if generation else loadmat(file, variable_names=_NAMES)
