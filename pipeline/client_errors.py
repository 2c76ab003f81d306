"""What a client can raise."""

from placerd.core.errors import PlacerdError


class UnavailableError(PlacerdError):
    """The daemon cannot be reached or will not take this client, or the client is closed."""


class FrameError(PlacerdError):
    """One frame has no result. Other frames are not affected."""


class FrameTimeoutError(FrameError, TimeoutError):
    """A frame's result did not come in time."""
