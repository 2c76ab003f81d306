"""Who may ask what.

A caller with the token may ask anything. Without it, the danger is a page on another site, which
can have a visitor's browser send requests to any address that the visitor can reach. Browsers mark
such requests, unless the site has pointed its own name at this node (DNS rebinding). That in turn
shows in the `Host` header.
"""

import hmac
import ipaddress
from urllib.parse import urlsplit

from aiohttp import web

from placerd.daemon.serving.messages import HttpSettings
from placerd.support.addresses import is_loopback
from placerd.web.errors import ForbiddenError, UnauthorizedError


class Access:
    def __init__(self, settings: HttpSettings) -> None:
        self._token = settings.token.encode() if settings.token else None
        self._is_open = settings.open
        self._is_loopback = is_loopback(settings.listen.host)

    def check_page(self, request: web.Request) -> None:
        """For the page's own files, which hold nothing of the node's."""
        if self._is_loopback and not self._token:
            _check_host(request)

    def check_viewer(self, request: web.Request) -> None:
        """For pictures, and all else that the page shows."""
        if self._token:
            self._require_token(_bearer(request))
        elif self._is_loopback:
            _check_host(request)
            _check_site(request)
        else:
            raise ForbiddenError(
                "off loopback this page needs a token; set http.token_file and restart placerd"
            )

    def check_caller(self, request: web.Request, api_key: bytes = b"") -> None:
        """For inference. `api_key` is DeepStack's field for the token."""
        offered = _bearer(request) or api_key
        if self._is_token(offered):
            return
        if self._token and not self._is_open:
            self._require_token(offered)
        # Other programs may know an open node by any name. A browser's POST has an origin.
        if self._is_loopback or "Origin" in request.headers:
            _check_host(request)
        _check_site(request)

    def may_send_key(self, request: web.Request) -> bool:
        """Whether the body must be read to tell if this caller has the token."""
        return self._token is not None and not _bearer(request)

    def _is_token(self, offered: bytes) -> bool:
        return self._token is not None and hmac.compare_digest(offered, self._token)

    def _require_token(self, offered: bytes) -> None:
        if not offered:
            raise UnauthorizedError(
                "this needs the token in http.token_file, as `Authorization: Bearer TOKEN` "
                "or as DeepStack's api_key"
            )
        if not self._is_token(offered):
            raise UnauthorizedError("the token is wrong")


def _bearer(request: web.Request) -> bytes:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""


def _check_host(request: web.Request) -> None:
    if not _is_own_host(request.headers.get("Host", "localhost")):
        raise ForbiddenError(
            "without the token, call this node `localhost` or by its IP address: "
            "any other name could belong to another site"
        )


def _is_own_host(host: str) -> bool:
    """Whether no stranger's DNS server decides where this name leads."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def _check_site(request: web.Request) -> None:
    headers = request.headers
    own_origins = (None, *(f"{scheme}://{headers.get('Host')}" for scheme in ("http", "https")))
    is_own_site = headers.get("Sec-Fetch-Site") in (None, "none", "same-origin")
    if not is_own_site or headers.get("Origin") not in own_origins:
        raise ForbiddenError("pages on other sites may not use this node")
