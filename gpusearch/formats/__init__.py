"""Files in and out: images, other tools' templates and our own."""

from gpusearch.formats.images import encode_image
from gpusearch.formats.reading import accepted, read_templates, stream_templates
from gpusearch.formats.writing import write_templates

__all__ = ["accepted", "encode_image", "read_templates", "stream_templates", "write_templates"]
