"""Models, their cuts, the tensor link, the worker and its client."""

from typing import TYPE_CHECKING

from placerd.core.errors import PlacerdError
from placerd.pipeline.client_errors import FrameError, FrameTimeoutError, UnavailableError

if TYPE_CHECKING:
    from placerd.pipeline.client import Client
else:

    def __getattr__(name: str) -> object:
        """Load the client on first use, so that quick commands do not wait for NumPy."""
        if name != "Client":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from placerd.pipeline.client import Client

        return Client


__all__ = ["Client", "FrameError", "FrameTimeoutError", "PlacerdError", "UnavailableError"]
