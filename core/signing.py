"""Signs MQTT messages with the cluster key, so that access to the broker is not enough."""

import hmac
from typing import TypeVar

import msgspec

from placerd.core.errors import PlacerdError

PROTOCOL_VERSION = 1
# An announcement is about 1 kB on a Pi, and 0.3 kB more per frequency domain on a server.
MAX_MESSAGE_BYTES = 256 * 1024

T = TypeVar("T")


class MessageError(PlacerdError):
    """A message from the network cannot be read."""


class WrongKeyError(MessageError):
    pass


class WrongVersionError(MessageError):
    pass


class _Envelope(msgspec.Struct):
    """Must stay readable in every later version, so that a mismatch can be named."""

    version: int
    signature: str = ""
    body: msgspec.Raw = msgspec.Raw(b"null")


def decode(payload: bytes, message_type: type[T]) -> T:
    """Read JSON from the network."""
    if len(payload) > MAX_MESSAGE_BYTES:
        raise MessageError(f"the message is larger than {MAX_MESSAGE_BYTES} bytes")
    try:
        return msgspec.json.decode(payload, type=message_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise MessageError(str(error)[:300]) from error


class Signer:
    """HMAC-SHA256 over the topic and the body, so a message cannot be moved to another topic."""

    def __init__(self, cluster_key: bytes) -> None:
        # The tensor link derives its certificates from the same key, under another label.
        self._key = hmac.digest(cluster_key, b"placerd mqtt signing", "sha256")

    def seal(self, topic: str, message: object) -> bytes:
        body = msgspec.json.encode(message)
        envelope = _Envelope(PROTOCOL_VERSION, self._signature(topic, body), msgspec.Raw(body))
        return msgspec.json.encode(envelope)

    def open(self, topic: str, payload: bytes, message_type: type[T]) -> T:
        envelope = decode(payload, _Envelope)
        if envelope.version != PROTOCOL_VERSION:
            raise WrongVersionError(
                f"protocol version {envelope.version}, where this node speaks {PROTOCOL_VERSION}"
            )
        body = bytes(envelope.body)
        expected = self._signature(topic, body)
        if not hmac.compare_digest(envelope.signature.encode(), expected.encode()):
            raise WrongKeyError("the signature does not match this node's cluster key")
        return decode(body, message_type)

    def _signature(self, topic: str, body: bytes) -> str:
        # No MQTT topic can contain NUL, so the two parts cannot be confused.
        return hmac.digest(self._key, topic.encode() + b"\0" + body, "sha256").hex()
