"""Cameras' addresses, which may hold a password."""

import re


def shown(uri: str) -> str:
    """Fit for a log: cameras take their passwords before the host, in the path or in the query."""
    scheme, separator, rest = uri.partition("://")
    host = re.split("[/?#]", rest.rpartition("@")[2])[0]
    return f"{scheme}://{host}" if separator else uri
