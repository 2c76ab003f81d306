"""Errors about a model's outputs."""

from placerd.core.errors import PlacerdError


class TaskError(PlacerdError):
    """A model's outputs do not suit the task."""
