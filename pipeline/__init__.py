"""Models, their cuts, the tensor link, the worker and its client."""

from placerd.core.errors import PlacerdError
from placerd.pipeline.client import Client
from placerd.pipeline.client_errors import FrameError, FrameTimeoutError, UnavailableError

__all__ = ["Client", "FrameError", "FrameTimeoutError", "PlacerdError", "UnavailableError"]
