"""Whatever a holder of the key says, it is refused or handled."""

import contextlib
import json

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from placerd.core.signing import MessageError, Signer
from placerd.daemon.mqtt.protocol import Announcement, LeaseOffer, Stamp, Terms
from placerd.daemon.status.parts import board_fields
from placerd.pipeline.protocol.messages import Service
from tests.support.announcements import announcement

SIGNER = Signer(b"k" * 32)
MESSAGES = (
    announcement("n", serving="head", appetite="idle", allowed_peers=("b",)),
    LeaseOffer(
        head="a",
        stamp=Stamp("x", 1),
        answers=Stamp("y", 2),
        terms=Terms(service=Service(head="a", model_id="m", spans=((0, 1),))),
    ),
)

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()


def slots(document):
    keys = document if isinstance(document, dict) else range(len(document))
    for key in keys:
        yield document, key
        if isinstance(document[key], dict | list):
            yield from slots(document[key])


@given(st.sampled_from(MESSAGES), st.data())
def test_a_message_with_any_field_replaced_is_refused_or_sound(message, data):
    document = json.loads(msgspec.json.encode(message))
    container, key = data.draw(st.sampled_from(list(slots(document))))
    container[key] = data.draw(scalars | st.lists(scalars, max_size=3))
    with contextlib.suppress(MessageError):
        opened = SIGNER.open("t", SIGNER.seal("t", document), type(message))
        assert SIGNER.open("t", SIGNER.seal("t", opened), type(message)) == opened
        if isinstance(opened, Announcement):
            assert 0 <= board_fields("n", opened.board, opened.followings)["load_ratio"] <= 1


def test_fields_that_a_later_release_adds_are_ignored():
    document = json.loads(msgspec.json.encode(MESSAGES[0])) | {"colour": "red"}
    assert SIGNER.open("t", SIGNER.seal("t", document), Announcement) == MESSAGES[0]
