"""Mutual TLS from the cluster key alone.

Every node derives the same signing key and self-signed certificate, and trusts nothing else. So a
finished handshake proves that the other end holds the cluster key, and session keys are fresh.

While the key is rotated a node has two identities. The end that dials names the one that it wants.
"""

import datetime
import hashlib
import os
import re
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from placerd.support.files import memory_file

# A Pi has no battery-backed clock. These are the first and last dates that X.509 can express.
VALID_FROM = datetime.datetime(1950, 1, 1, tzinfo=datetime.UTC)
VALID_UNTIL = datetime.datetime(9999, 12, 31, 23, 59, 59, tzinfo=datetime.UTC)

_CHACHA = "ECDHE-ECDSA-CHACHA20-POLY1305"
_WRONG_KEY_ALERTS = ("TLSV1_ALERT_UNKNOWN_CA", "TLSV1_ALERT_DECRYPT_ERROR")


class Identity(NamedTuple):
    """What one cluster key makes of a node."""

    name: str
    """Sent in the clear as the server's name. It tells no more than the certificate does."""
    client: ssl.SSLContext
    server: ssl.SSLContext


def make_identities(keys: Sequence[bytes], cluster: str, *, aes: bool) -> list[Identity]:
    """One for each key, in their order. Any of their server contexts answers to all the names."""
    identities = [
        Identity(
            _name(_derive_key(key, cluster)),
            make_context(key, cluster, server=False, aes=aes),
            make_context(key, cluster, server=True, aes=aes),
        )
        for key in keys
    ]
    servers = {identity.name: identity.server for identity in identities}

    def choose(connection: Any, name: str | None, _context: object) -> None:
        connection.context = servers.get(name or "", connection.context)

    for server in servers.values():
        server.sni_callback = choose
    return identities


def has_aes_instructions(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    try:
        text = cpuinfo.read_text(errors="replace")
    except OSError:
        return False
    return bool(re.search(r"^(flags|Features)\s*:.*\baes\b", text, re.MULTILINE))


def make_context(cluster_key: bytes, cluster: str, *, server: bool, aes: bool) -> ssl.SSLContext:
    key = _derive_key(cluster_key, cluster)
    certificate = _certify(key).public_bytes(serialization.Encoding.PEM)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificate.decode())
    _load_identity(context, key, certificate)
    context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
    if server:
        context.num_tickets = 0
    # Python cannot choose among TLS 1.3's ciphers, and OpenSSL puts AES first. A board that is
    # slow at AES therefore stops at 1.2, where the only cipher on offer is ChaCha20.
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers(_CHACHA)
    if not aes:
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    return context


def explain(error: OSError) -> str:
    """Why a connection failed, in a user's words."""
    if isinstance(error, ssl.SSLError):
        reason = getattr(error, "reason", None)
        if isinstance(error, ssl.SSLCertVerificationError) or reason in _WRONG_KEY_ALERTS:
            return "it has a different cluster key"
        return f"TLS failed ({reason or error})"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return error.strerror or str(error)


def _derive_key(cluster_key: bytes, cluster: str) -> Ed25519PrivateKey:
    purpose = b"placerd tensor link 1\0" + cluster.encode()
    seed = HKDF(hashes.SHA256(), length=32, salt=None, info=purpose).derive(cluster_key)
    return Ed25519PrivateKey.from_private_bytes(seed)


def _name(key: Ed25519PrivateKey) -> str:
    public = key.public_key().public_bytes(
        serialization.Encoding.Raw, serialization.PublicFormat.Raw
    )
    return f"key-{hashlib.sha256(public).hexdigest()[:16]}"


def _certify(key: Ed25519PrivateKey) -> x509.Certificate:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "placerd")])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=1,
        not_valid_before=VALID_FROM,
        not_valid_after=VALID_UNTIL,
    )
    return builder.sign(key, algorithm=None)


def _load_identity(context: ssl.SSLContext, key: Ed25519PrivateKey, certificate: bytes) -> None:
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    # The ssl module loads keys only from a path, so give it one that leads to memory.
    with memory_file("placerd-identity") as memory:
        memory.write(private + certificate)
        memory.flush()
        context.load_cert_chain(f"/proc/self/fd/{memory.fileno()}")
