"""Why a request gets no answer."""

from http import HTTPStatus

from placerd.core.errors import PlacerdError


class RequestError(PlacerdError):
    """The request itself is at fault, so sending it again will not help."""

    status = HTTPStatus.BAD_REQUEST


class UnauthorizedError(RequestError):
    status = HTTPStatus.UNAUTHORIZED


class ForbiddenError(RequestError):
    status = HTTPStatus.FORBIDDEN


class NotFoundError(RequestError):
    status = HTTPStatus.NOT_FOUND


class TooSlowError(RequestError):
    status = HTTPStatus.REQUEST_TIMEOUT


class TooLargeError(RequestError):
    status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE


class NotNowError(PlacerdError):
    """The node is full, or cannot run the model at present."""


class RefusedError(NotNowError):
    """The worker did not start the frame."""
