"""The HTTP service: a searcher that stays loaded, behind tokens. Needs the extra `serve`."""

from importlib.util import find_spec

if not all(map(find_spec, ["fastapi", "prometheus_client", "python_multipart", "uvicorn"])):
    raise ImportError("the service needs its extra; in the clone, run: pip install '.[serve]'")

from gpusearch.service.app import create_app
from gpusearch.service.limits import Limits
from gpusearch.service.server import Server
from gpusearch.service.tokens import Tokens

__all__ = ["Limits", "Server", "Tokens", "create_app"]
