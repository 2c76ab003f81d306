"""Signs MQTT messages with the cluster key, so that access to the broker is not enough."""

import hmac
from collections.abc import Sequence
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


class _Envelope(msgspec.Struct, omit_defaults=True):
    """Must stay readable in every later version, so that a mismatch can be named."""

    version: int
    signature: str = ""
    body: msgspec.Raw = msgspec.Raw(b"null")
    next_signature: str = ""
    """With the new key, during a rotation. Release 0.1.0 reads only the other."""


def decode(payload: bytes, message_type: type[T]) -> T:
    """Read JSON from the network."""
    if len(payload) > MAX_MESSAGE_BYTES:
        raise MessageError(f"the message is larger than {MAX_MESSAGE_BYTES} bytes")
    try:
        return msgspec.json.decode(payload, type=message_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise MessageError(str(error)[:300]) from error


class Signer:
    """HMAC-SHA256 over the topic and the body, so a message cannot be moved to another topic.

    While the key is rotated it signs with both keys, and believes either.
    """

    def __init__(self, *cluster_keys: bytes) -> None:
        self.use(cluster_keys)

    def use(self, cluster_keys: Sequence[bytes]) -> None:
        """The current key first, and then the previous one, if there is one."""
        # The tensor link derives its certificates from the same keys, under another label.
        self._keys = [hmac.digest(key, b"placerd mqtt signing", "sha256") for key in cluster_keys]

    def seal(self, topic: str, message: object) -> bytes:
        body = msgspec.json.encode(message)
        oldest, *newer = reversed(self._signatures(topic, body))
        return msgspec.json.encode(_Envelope(PROTOCOL_VERSION, oldest, msgspec.Raw(body), *newer))

    def open(self, topic: str, payload: bytes, message_type: type[T]) -> T:
        envelope = decode(payload, _Envelope)
        if envelope.version != PROTOCOL_VERSION:
            raise WrongVersionError(
                f"protocol version {envelope.version}, where this node speaks {PROTOCOL_VERSION}"
            )
        body = bytes(envelope.body)
        if not any(
            hmac.compare_digest(given.encode(), expected.encode())
            for expected in self._signatures(topic, body)
            for given in (envelope.signature, envelope.next_signature)
        ):
            raise WrongKeyError("the signature does not match this node's cluster key")
        return decode(body, message_type)

    def _signatures(self, topic: str, body: bytes) -> list[str]:
        # No MQTT topic can contain NUL, so the two parts cannot be confused.
        signed = topic.encode() + b"\0" + body
        return [hmac.digest(key, signed, "sha256").hex() for key in self._keys]
