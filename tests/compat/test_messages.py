"""What release 0.1.0 sends is understood, and is sent again with the same tags and fields."""

import contextlib
import json
import socket
import ssl
from typing import Union

import msgspec
import numpy as np
import pytest

from placerd.core.signing import Signer
from placerd.daemon.commands.commands import parse_command
from placerd.daemon.commands.gate import SignedCommand
from placerd.daemon.mqtt.protocol import Announcement, LeaseOffer, Topics
from placerd.pipeline.link.tls import make_context
from placerd.pipeline.protocol import client_messages, codecs, wire_arrays
from placerd.pipeline.protocol.link_messages import LinkMessage
from placerd.pipeline.protocol.wire import Inbox, Outbox
from tests.compat.samples import FIXTURES, KEY, arrays, losses

SIGNED = json.loads((FIXTURES / "mqtt/signed.json").read_text())
SIGNED_TYPES = {"announce": Announcement, "plan": LeaseOffer, "command": SignedCommand}
CODECS = ("raw", "zstd", "float16", "float16_zstd", "int8", "int8_zstd")
SMALL_TENSORS = {
    "scores": np.array([[0, 0.25, 0.5], [0.75, 1, 1.25]], np.float32),
    "mask": np.array([True]),
}


def frames(folder):
    return sorted(f"{folder}/{path.name}" for path in (FIXTURES / folder).iterdir())


def received(name):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall((FIXTURES / name).read_bytes())
        theirs.shutdown(socket.SHUT_WR)
        return Inbox().read(ours)


def assert_nothing_lost(sent, message):
    assert losses(json.loads(sent), json.loads(msgspec.json.encode(message))) == []


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


@pytest.mark.parametrize("name", SIGNED)
def test_a_signed_message_is_verified_and_read_whole(name):
    leaf = name.split()[0]
    topic, payload = SIGNED[name]["topic"], SIGNED[name]["payload"].encode()

    message = Signer(KEY).open(topic, payload, SIGNED_TYPES[leaf])

    assert Topics("default").of("pi2", leaf) == topic
    assert_nothing_lost(json.dumps(json.loads(payload)["body"]), message)


@pytest.mark.parametrize("name", SIGNED)
def test_a_body_gets_the_same_envelope_and_signature(name):
    topic, payload = SIGNED[name]["topic"], SIGNED[name]["payload"]
    body = msgspec.json.decode(payload, type=dict[str, msgspec.Raw])["body"]
    assert losses(json.loads(payload), json.loads(Signer(KEY).seal(topic, body))) == []


@pytest.mark.parametrize("name", [name for name in SIGNED if name.startswith("command")])
def test_an_operator_command_is_read_whole(name):
    command = json.dumps(json.loads(SIGNED[name]["payload"])["body"]["command"])
    assert_nothing_lost(command, parse_command(command.encode()))


@pytest.mark.parametrize("name", frames("link") + frames("local-socket"))
def test_a_message_is_framed_into_the_same_bytes(name):
    message = received(name)
    outbox = Outbox()
    outbox.put(message.header, [message.body])
    ours, theirs = socket.socketpair()
    with ours, theirs:
        outbox.write(ours)
        assert theirs.recv(1 << 16) == (FIXTURES / name).read_bytes()


@pytest.mark.parametrize("name", frames("link"))
def test_a_tensor_link_header_is_read_whole(name):
    header = received(name).header
    assert_nothing_lost(header, msgspec.json.decode(header, type=LinkMessage))


@pytest.mark.parametrize("name", frames("local-socket"))
def test_a_local_socket_header_is_read_whole(name):
    structs = (k for k in vars(client_messages).values() if hasattr(k, "__struct_config__"))
    tagged = tuple(k for k in structs if k is not msgspec.Struct and k.__struct_config__.tag)
    header = received(name).header
    assert_nothing_lost(header, msgspec.json.decode(header, type=Union[tagged]))  # noqa: UP007


@pytest.mark.parametrize("name", ["local-socket/frame.bin", "local-socket/result.bin"])
def test_arrays_on_the_local_socket_keep_their_layout(name):
    message = received(name)
    layout = json.loads(message.header)["arrays"]
    assert_identical(wire_arrays.unpack(layout, message.body), SMALL_TENSORS)

    new_layout, buffers = wire_arrays.pack(SMALL_TENSORS)
    assert (json.loads(json.dumps(new_layout)), b"".join(buffers)) == (layout, bytes(message.body))


@pytest.mark.parametrize("name", ["link/work.bin", "link/result.bin"])
def test_tensors_on_the_link_keep_their_layout(name):
    body = received(name).body
    assert_identical(codecs.decode(body, 1 << 20), SMALL_TENSORS)
    assert b"".join(codecs.encode(SMALL_TENSORS, "raw")) == bytes(body)


def decoded_by_the_release(codec):
    prefix = (codec.removesuffix("zstd").strip("_") or "raw") + "."
    stored = arrays("codecs/decoded.npz")
    return {name.removeprefix(prefix): a for name, a in stored.items() if name.startswith(prefix)}


@pytest.mark.parametrize("codec", CODECS)
def test_a_codec_decodes_to_the_same_values(codec):
    content = (FIXTURES / f"codecs/{codec}.bin").read_bytes()
    assert_identical(codecs.decode(content, 1 << 20), decoded_by_the_release(codec))


# What zstd makes of the same bytes depends on the library's version.
@pytest.mark.parametrize("codec", [codec for codec in CODECS if "zstd" not in codec])
def test_a_codec_encodes_to_the_same_bytes(codec):
    content = b"".join(codecs.encode(decoded_by_the_release("raw"), codec))
    assert content == (FIXTURES / f"codecs/{codec}.bin").read_bytes()


def test_a_cluster_key_gives_the_same_certificate():
    ends = []
    to_server, to_client = ssl.MemoryBIO(), ssl.MemoryBIO()
    for server, pipes in ((False, (to_client, to_server)), (True, (to_server, to_client))):
        context = make_context(KEY, "default", server=server, aes=True)
        ends.append(context.wrap_bio(*pipes, server_side=server))
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()

    released = (FIXTURES / "tls/certificate.der").read_bytes()
    assert [end.getpeercert(binary_form=True) for end in ends] == [released, released]
