import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from placerd.core.signing import Signer
from placerd.daemon.commands.commands import COMMANDS, Pause, Reply, SetPin
from placerd.daemon.commands.gate import COMMAND_BURST, CommandGate, SignedCommand
from placerd.daemon.mqtt.broker import MqttMessage
from placerd.daemon.mqtt.protocol import LEASE_S, Stamper

TOPIC = "placerd/default/a/command"
SIGNER = Signer(b"k" * 32)


class Gate:
    def __init__(self, mode="open"):
        self.ran, self.replies = [], []
        self.stamper = Stamper(0)
        self._gate = CommandGate(
            mode=lambda: mode,
            signer=SIGNER,
            stamper=self.stamper,
            submit=self._run,
            send_reply=self.replies.append,
        )

    def _run(self, command, respond):
        self.ran.append(command)
        respond(Reply(id=command.id, ok=True, result=len(self.ran)))

    def send(self, payload, now_s=0, *, replayed=False):
        payload = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        self._gate.receive(MqttMessage(TOPIC, payload, replayed), now_s)

    def signed_pause(self, signer=SIGNER):
        command = msgspec.Raw(b'{"id": "7", "command": "pause"}')
        return signer.seal(TOPIC, SignedCommand("7", self.stamper.issue(0), command))


@pytest.mark.parametrize(
    "payload", [b"pause", b" Pause\r\n", b'"pause"', b'\xef\xbb\xbf{"command": "PAUSE"}']
)
def test_a_command_is_read_as_people_type_it(payload):
    gate = Gate()
    gate.send(payload)
    assert gate.ran == [Pause()]


def test_numbers_may_be_quoted():
    gate = Gate()
    gate.send({"id": 7, "command": "pin", "split": "3", "frequency_mhz": "1200"})
    assert gate.ran == [SetPin(id=7, split=3, frequency_mhz=1200)]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"command": "dance"}, "unknown command 'dance'"),
        ({"command": "pin", "splitt": 1}, "pin takes split"),
        ({"command": "pin", "split": -1}, "split"),
        ({"command": "pin", "frequency_mhz": "nan"}, "frequency_mhz"),
        ({"command": "set", "objective": "speed"}, "objective"),
    ],
)
def test_a_refusal_carries_the_id_and_the_cause(fields, cause):
    gate = Gate()
    gate.send({"id": "7"} | fields)
    [reply] = gate.replies
    assert (reply.id, reply.ok) == ("7", False)
    assert cause in reply.error


def test_a_repeated_id_gets_the_first_reply_and_is_not_run_again():
    gate = Gate()
    gate.send({"id": "7", "command": "pause"})
    gate.send({"id": "7", "command": "pause"}, 1)
    gate.send({"id": "7", "command": "resume"}, 2)
    assert gate.ran == [Pause(id="7")]
    assert gate.replies[0] == gate.replies[1]
    assert "already used" in gate.replies[2].error


def test_a_retained_command_is_not_replayed():
    gate = Gate()
    gate.send(b"pause", replayed=True)
    assert not gate.ran


def test_a_flood_is_refused_and_then_forgiven():
    gate = Gate()
    for _ in range(2 * COMMAND_BURST):
        gate.send(b"pause")
    assert len(gate.ran) == COMMAND_BURST
    assert "per second" in gate.replies[-1].error
    gate.send(b"pause", 1)
    assert gate.replies[-1].ok


@pytest.mark.parametrize("mode", ["signed", "off"])
def test_plain_commands_can_be_refused(mode):
    gate = Gate(mode)
    gate.send({"id": "7", "command": "pause"})
    assert not gate.ran
    assert (gate.replies[0].id, gate.replies[0].ok) == ("7", False)


def test_a_signed_command_runs_once_and_its_recording_never():
    gate = Gate("signed")
    recorded = gate.signed_pause()
    for now_s in (0, 1, LEASE_S + 1, 100_000):
        gate.send(recorded, now_s)
    assert gate.ran == [Pause(id="7")]


def test_a_command_signed_with_another_key_is_refused():
    gate = Gate("signed")
    gate.send(gate.signed_pause(Signer(b"x" * 32)))
    assert not gate.ran
    assert gate.replies[0].id == "7"


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
keys = sorted({key for kind in COMMANDS.values() for key in kind.__struct_fields__})
near_commands = st.fixed_dictionaries(
    {"command": st.sampled_from(sorted(COMMANDS)) | json_values},
    optional=dict.fromkeys([*keys, "signature", "version", "body"], json_values),
)


@given(st.binary(min_size=1) | near_commands)
def test_anything_at_all_gets_exactly_one_reply(payload):
    gate = Gate()
    gate.send(payload)
    [reply] = gate.replies
    assert json.loads(msgspec.json.encode(reply))["ok"] == bool(gate.ran)
