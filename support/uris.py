"""Cameras' addresses: how to read one, and how to show it without its password.

A password may stand before the host, in the path or in the query, and the address around it may
be mistyped. So nothing here looks for the password: only what is surely not one is shown.
"""

import re
from dataclasses import dataclass
from urllib.parse import quote

HIDDEN = "***"
ADDRESS_FIX = (
    "Write it as rtsp://user:password@host:554/path, in quotes. In a password, write # as %23, "
    "? as %3F, / as %2F, @ as %40 and % as %25. If it is a file or a folder, give its full path."
)

_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}"
_IP = rf"{_IPV4}|\[[\da-fA-F:.]+(?:%[\w.-]+)?\]"
_SCHEME = re.compile(r"((?:async:|cache:)?[a-zA-Z][a-zA-Z\d+]*)://(.*)", re.DOTALL)
_HOST = re.compile(rf"({_IP}|[\w.-]*)(:\d{{0,5}})?(?=[/?]|#[^@]*$|$)")
_SCHEME_WORD = r"(?i:\b(?:rt[sm]?p|rstp|https?|tcp|udp|srt)s?)"
# What no number, name or ordinary path has.
_LOGIN_SIGNS = re.compile(
    rf":/|^//|:.*@|\?.*=|(?i:pass|pwd|token|key)\w*=|^\W*{_SCHEME_WORD}[:;\s\\]|^[^/].*@"
)
# What a relative path hardly ever has.
_ADDRESS_SIGNS = re.compile(
    rf"[:@?=]|^[^/]*//|^\W*{_SCHEME_WORD}[;/\s\\]|^\W*(?:{_IPV4}|localhost|[\w-]+\.(?:local|lan))/"
)
# `admin:1234` looks just like a host and its port.
_USUAL_PORTS = (":80", ":81", ":443", ":554", ":1935", ":8000", ":8080", ":8081", ":8554")
_USUAL_PATH = re.compile(
    r"(?i)(/((live|stream(ing)?|video|channels?|cam|main|sub|h26[45]|mjpe?g|snapshot)\d?"
    r"(\.(jpg|cgi|sdp|mjpe?g))?)?)*"
)


@dataclass(frozen=True, repr=False)
class CameraAddress:
    scheme: str
    login: str
    """With its `@`, or empty."""
    host: str
    port: str
    """With its colon, or empty."""
    rest: str
    """The path and the query."""

    @property
    def url(self) -> str:
        """With those characters of the login escaped that would otherwise end it."""
        login = re.sub("[/?#]", lambda match: quote(match[0], safe=""), self.login)
        return f"{self.scheme}://{login}{self.host}{self.port}{self.rest}"

    @property
    def shown_host(self) -> str:
        """The host and the port, unless they could be a piece of a password."""
        if re.fullmatch(_IP, self.host):
            return self.host + self.port
        # The true host may stand before this one, or after it.
        if re.search("[/?#=]", self.login) or re.search(f"@|{_IPV4}", self.host + self.rest):
            return HIDDEN
        is_port = "." in self.host or self.host == "localhost" or self.port in ("", *_USUAL_PORTS)
        return self.host + (self.port if is_port else f":{HIDDEN}")


def read_address(uri: str) -> CameraAddress | None:
    """The parts of an address, or None if it is mistyped or can be read in several ways."""
    if not (match := _SCHEME.fullmatch(uri)):
        return None
    scheme, text = match[1].lower(), match[2]
    readings = [
        CameraAddress(scheme, text[:start], host[1], host[2] or "", text[host.end() :])
        for start in (0, *(at.end() for at in re.finditer("@", text)))
        if (host := _HOST.match(text, start))
    ]
    if readings and not re.search("[/?#]", readings[0].login):
        return readings[0]
    # The password holds a character that should have been escaped, if this can be a login at all.
    if len(readings) == 1 and re.fullmatch(r"[\w@+-]+:[^=]*", readings[0].login):
        return readings[0]
    return None


def is_address(text: str) -> bool:
    """Whether this is meant as a network address, however badly it is typed, and not as a path."""
    if text.startswith("file://"):
        return False
    is_path = text.startswith(("/", "./", "../", "~/"))
    return "://" in text or (not is_path and bool(_ADDRESS_SIGNS.search(text)))


def may_hold_password(text: str) -> bool:
    """For text that is not expected to be an address, such as a value under the wrong key."""
    return bool(_LOGIN_SIGNS.search(text))


def shown(uri: str, *, outline: bool = False) -> str:
    """An address's scheme and host, fit for a log. An ordinary path comes back as it is.

    With `outline`, *** stands for each part that is left out.
    """
    path = uri.removeprefix("file://")
    if not (is_address(uri) or may_hold_password(path)):
        return uri
    address = read_address(uri)
    if address is None:
        scheme = re.match(rf"{_SCHEME_WORD}[:/]+", uri)
        return (scheme[0] if scheme else "") + HIDDEN
    if not outline:
        return f"{address.scheme}://{address.shown_host}"
    path, has_query, _ = address.rest.partition("?")
    return "".join(
        (
            f"{address.scheme}://",
            f"{HIDDEN}@" if address.login else "",
            address.shown_host,
            path if _USUAL_PATH.fullmatch(path) else f"/{HIDDEN}",
            f"?{HIDDEN}" if has_query else "",
        )
    )
