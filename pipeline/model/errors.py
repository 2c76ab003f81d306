"""What a model, or a frame for it, can be refused with. Importing this loads no library."""

from placerd.core.errors import PlacerdError


class ModelError(PlacerdError):
    """A model cannot be read, stored, built or run."""


class ModelDamagedError(ModelError):
    """A stored model is no longer what its id says."""


class InputError(PlacerdError):
    """A frame is not what the model takes."""
