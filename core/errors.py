"""The root of placerd's exceptions. Standard library only, because the client imports it."""


class PlacerdError(Exception):
    """A failure whose message is fit to show to a user, without a traceback."""


class ConfigError(PlacerdError):
    """The configuration is wrong; starting again will not help."""


class PlanError(PlacerdError):
    """A plan or pin cannot run on this model and cluster."""
