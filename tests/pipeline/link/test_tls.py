import datetime
import ssl

import pytest
from cryptography import x509

from placerd.pipeline.link import tls

KEY = b"k" * 32


def context(*, server, key=KEY, cluster="default", aes=True):
    return tls.make_context(key, cluster, server=server, aes=aes)


def shake_hands(client_context, server_context, name=None):
    to_client, to_server = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(to_client, to_server, server_hostname=name)
    server = server_context.wrap_bio(to_server, to_client, server_side=True)
    for end in (client, server) * 3:
        try:
            end.do_handshake()
        except ssl.SSLWantReadError:
            continue
    client.write(b"tensor")
    assert server.read() == b"tensor"
    return client


@pytest.mark.parametrize("client_aes", [True, False])
@pytest.mark.parametrize("server_aes", [True, False])
def test_chacha20_is_used_unless_both_boards_have_aes(client_aes, server_aes):
    client = shake_hands(
        context(server=False, aes=client_aes), context(server=True, aes=server_aes)
    )
    assert ("CHACHA20" in client.cipher()[0]) != (client_aes and server_aes)


@pytest.mark.parametrize("aes", [True, False])
@pytest.mark.parametrize("other", [{"key": b"j" * 32}, {"cluster": "other"}])
def test_a_server_of_another_cluster_is_refused_by_name(other, aes):
    with pytest.raises(ssl.SSLError) as raised:
        shake_hands(context(server=False, aes=aes), context(server=True, **other))
    assert tls.explain(raised.value) == "it has a different cluster key"


@pytest.mark.parametrize("aes", [True, False])
@pytest.mark.parametrize("has_certificate", [True, False])
def test_the_server_checks_the_client_too(has_certificate, aes):
    if has_certificate:
        client = context(server=False, key=b"j" * 32)
    else:
        client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname = False
    client.verify_mode = ssl.CERT_NONE
    with pytest.raises(ssl.SSLError, match=r"CERTIFICATE"):
        shake_hands(client, context(server=True, aes=aes))


@pytest.mark.parametrize("aes", [True, False])
def test_a_server_with_two_keys_answers_with_the_one_that_is_asked_for(aes):
    new, old = tls.make_identities([b"n" * 32, KEY], "default", aes=aes)
    (stranger,) = tls.make_identities([b"x" * 32], "default", aes=aes)
    for client, name in ((new.client, new.name), (old.client, old.name), (old.client, None)):
        shake_hands(client, old.server, name)
    stranger.client.verify_mode = ssl.CERT_NONE
    for name in (new.name, old.name, stranger.name):
        with pytest.raises(ssl.SSLError, match="CERTIFICATE"):
            shake_hands(stranger.client, old.server, name)


def test_the_certificate_is_valid_on_any_date_that_a_board_may_believe():
    client = shake_hands(context(server=False), context(server=True))
    certificate = x509.load_der_x509_certificate(client.getpeercert(binary_form=True))
    assert certificate.not_valid_before_utc < datetime.datetime.fromtimestamp(0, datetime.UTC)
    assert certificate.not_valid_after_utc.year == 9999


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Features\t: fp asimd evtstrm crc32 cpuid", False),
        ("Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32", True),
        ("flags\t\t: fpu sse2 popcnt aes xsave avx", True),
    ],
)
def test_aes_instructions_are_read_from_cpuinfo(tmp_path, line, expected):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\n{line}\n")
    assert tls.has_aes_instructions(tmp_path / "cpuinfo") == expected
