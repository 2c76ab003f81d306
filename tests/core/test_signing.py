import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from placerd.core.signing import (
    MAX_MESSAGE_BYTES,
    MessageError,
    Signer,
    WrongKeyError,
    WrongVersionError,
    decode,
)

SIGNER = Signer(b"k" * 32)
SEALED = SIGNER.seal("a/b", {"split": 3})


def test_a_sealed_message_opens_with_the_same_key():
    assert Signer(b"k" * 32).open("a/b", SEALED, dict) == {"split": 3}


def test_version_1_stays_readable():
    signature = b"a4efda054ea4803b468b851542bd66932afdd81f39c09f8e96f05d4ae4fcfe36"
    sealed = b'{"version":1,"signature":"%s","body":{"split":3}}' % signature
    assert SIGNER.open("a/b", sealed, dict) == {"split": 3}


@pytest.mark.parametrize(
    ("key", "topic", "payload"),
    [
        (b"x" * 32, "a/b", SEALED),
        (b"k" * 32, "a/c", SEALED),
        (b"k" * 32, "a/b", SEALED.replace(b":3", b":4")),
        (b"k" * 32, "a/b", '{"version":1,"signature":"é","body":{}}'.encode()),
    ],
    ids=["key", "topic", "body", "signature"],
)
def test_any_change_breaks_the_signature(key, topic, payload):
    with pytest.raises(WrongKeyError):
        Signer(key).open(topic, payload, dict)


OLD, NEW = b"k" * 32, b"n" * 32


@pytest.mark.parametrize("other", [[OLD], [NEW, OLD], [NEW], [b"x" * 32, NEW]])
def test_a_node_with_two_keys_talks_to_any_that_has_either(other):
    both, other = Signer(NEW, OLD), Signer(*other)
    assert other.open("a", both.seal("a", 1), int) == both.open("a", other.seal("a", 1), int) == 1
    with pytest.raises(WrongKeyError):
        Signer(b"y" * 32).open("a", both.seal("a", 1), int)


def test_the_signature_that_the_first_release_reads_is_the_previous_keys():
    sealed = json.loads(Signer(NEW, OLD).seal("a/b", {"split": 3}))
    assert sealed["signature"] == json.loads(SEALED)["signature"]


def test_another_version_is_named_whatever_else_it_holds():
    with pytest.raises(WrongVersionError, match="version 2"):
        SIGNER.open("a/b", json.dumps({"version": 2, "new": []}).encode(), dict)


@pytest.mark.parametrize("payload", [b" " * (MAX_MESSAGE_BYTES + 1), b"[" * 100_000, b'"\xff"'])
def test_huge_deep_and_misencoded_messages_are_refused(payload):
    with pytest.raises(MessageError):
        decode(payload, object)


@given(st.integers(0, len(SEALED)), st.integers(0, 4), st.binary(max_size=4))
def test_a_damaged_message_is_refused_or_means_the_same(start, length, patch):
    with contextlib.suppress(MessageError):
        opened = SIGNER.open("a/b", SEALED[:start] + patch + SEALED[start + length :], dict)
        assert opened == {"split": 3}
