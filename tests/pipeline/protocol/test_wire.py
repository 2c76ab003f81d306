import contextlib
import socket
import tracemalloc

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

from placerd.core.plan import Stage
from placerd.pipeline.protocol import wire, wire_arrays
from placerd.pipeline.protocol.link_messages import FrameTimings, Hello, LinkMessage, Work
from placerd.pipeline.protocol.wire import Inbox, Outbox, WireError


class Trickle:
    """A non-blocking socket that moves a few bytes at a time, and blocks in between."""

    def __init__(self, data=b"", step=7):
        self.data, self._step, self._blocks = bytearray(data), step, False

    def _take_turn(self):
        self._blocks = not self._blocks
        if self._blocks:
            raise BlockingIOError

    def send(self, view):
        self._take_turn()
        self.data += view[: self._step]
        return min(len(view), self._step)

    def recv_into(self, view):
        self._take_turn()
        count = min(len(view), self._step, len(self.data))
        view[:count] = self.data[:count]
        del self.data[:count]
        return count


def flush(outbox, connection):
    while outbox:
        with contextlib.suppress(BlockingIOError):
            outbox.write(connection)


def read_all(connection):
    inbox, messages = Inbox(), []
    with contextlib.suppress(ConnectionResetError):
        while True:
            with contextlib.suppress(BlockingIOError):
                header, body = inbox.read(connection)
                messages.append((header, bytes(body)))
    return messages


pieces = st.binary(max_size=40) | st.just(b"x" * (wire.JOIN_BELOW_BYTES + 1))
messages = st.lists(st.tuples(st.binary(min_size=1, max_size=40), st.lists(pieces, max_size=3)))


@given(messages, st.integers(5, 5000))
def test_messages_survive_any_fragmentation(sent, step):
    outbox, connection = Outbox(), Trickle(step=step)
    for header, body in sent[:4]:
        outbox.put(header, body)
    flush(outbox, connection)
    assert read_all(connection) == [(header, b"".join(body)) for header, body in sent[:4]]


def test_a_message_can_jump_the_queue_or_be_withdrawn_until_it_has_begun():
    outbox, connection = Outbox(), Trickle()
    for name in (b"begun", b"withdrawn", b"last"):
        outbox.put(name, [bytes(wire.JOIN_BELOW_BYTES)], key=name)
    with pytest.raises(BlockingIOError):
        outbox.write(connection)
    outbox.withdraw(b"begun")
    outbox.withdraw(b"withdrawn")
    outbox.put(b"urgent", first=True)
    flush(outbox, connection)
    assert [header for header, _ in read_all(connection)] == [b"begun", b"urgent", b"last"]


@pytest.mark.parametrize(
    ("prefix", "complaint"),
    [
        ((b"GET ", 1, 2, 0), "does not speak placerd's protocol"),
        ((wire.MAGIC, 2, 2, 0), "version 2, not 1"),
        ((wire.MAGIC, 1, 0, 0), "header must have"),
        ((wire.MAGIC, 1, 2**32 - 1, 0), "header must have"),
        ((wire.MAGIC, 1, 2, wire.MAX_BODY_BYTES + 1), "over the limit"),
    ],
)
def test_a_bad_prefix_is_refused_before_anything_is_allocated(prefix, complaint):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(wire.PREFIX.pack(*prefix))
        tracemalloc.start()
        try:
            with pytest.raises(WireError, match=complaint):
                Inbox().read(ours)
            assert tracemalloc.get_traced_memory()[1] < 100_000
        finally:
            tracemalloc.stop()


@given(st.sampled_from([b"", wire.MAGIC, wire.MAGIC + b"\1\0\0\0"]), st.binary(max_size=200))
def test_any_bytes_give_messages_or_a_wire_error(start, rest):
    with contextlib.suppress(WireError):
        read = read_all(Trickle(start + rest))
        assert sum(wire.PREFIX.size + len(h) + len(b) for h, b in read) <= len(start + rest)


dtypes = st.one_of(
    st_numpy.boolean_dtypes(),
    st_numpy.integer_dtypes(),
    st_numpy.unsigned_integer_dtypes(),
    st_numpy.floating_dtypes(sizes=(16, 32, 64)),
)
arrays = st_numpy.arrays(dtypes, st_numpy.array_shapes(min_dims=0, min_side=0, max_side=4))


@given(st.dictionaries(st.text(max_size=5), arrays | arrays.map(np.transpose), max_size=3))
def test_arrays_of_any_type_order_and_shape_come_back_equal(tensors):
    layout, buffers = wire_arrays.pack(tensors)
    outbox, connection = Outbox(), Trickle(step=1 << 20)
    outbox.put(b"{}", buffers)
    flush(outbox, connection)
    [(_, body)] = read_all(connection)
    unpacked = wire_arrays.unpack(layout, memoryview(body))
    assert list(unpacked) == list(tensors)
    for name, array in tensors.items():
        assert (unpacked[name].shape, unpacked[name].dtype.name) == (array.shape, array.dtype.name)
        np.testing.assert_array_equal(unpacked[name], array)


sizes = st.integers(-2, 4) | st.sampled_from([2**31, 2**63, 2**70])
types = st.sampled_from(["float32", "uint8", "object", "O", "V8", ""])


@given(
    st.lists(st.tuples(st.text(max_size=2), types, st.lists(sizes, max_size=3)), max_size=3),
    st.sampled_from([0, 5, 16, 32, 64]),
)
def test_any_layout_gives_views_of_the_body_or_a_wire_error(layout, body_bytes):
    with contextlib.suppress(WireError):
        tensors = wire_arrays.unpack(layout, memoryview(bytes(body_bytes)))
        assert sum(array.nbytes for array in tensors.values()) <= body_bytes
        assert not any(array.dtype.hasobject for array in tensors.values())


WORK = Work(
    7, "head", "0" * 64, (Stage("head", 0, 1), Stage("peer", 1, 4, "zstd")), 1, FrameTimings()
)


@given(st.data())
def test_a_damaged_link_header_decodes_or_is_refused(data):
    text = bytearray(msgspec.json.encode(WORK))
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, len(text) - 1))
        text[at : at + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        work = msgspec.json.decode(text, type=LinkMessage)
        assert 0 <= work.position < 8
        assert 1 <= len(work.stages) <= 8


@pytest.mark.parametrize("name", ["", "../etc", "a\n", "a/+/#", "\x1b[2J", "x" * 65])
def test_a_node_must_introduce_itself_with_a_plain_name(name):
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(msgspec.json.encode(Hello(name)), type=LinkMessage)
