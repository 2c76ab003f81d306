"""Decides which commands from MQTT get to run, and sees that each is answered."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import msgspec

from placerd.core.signing import MessageError, Signer, decode
from placerd.daemon.commands.commands import (
    Command,
    CommandId,
    Observe,
    Reply,
    ShowStatus,
    id_in,
    parse_command,
    refusal,
)
from placerd.daemon.mqtt.broker import MqttMessage
from placerd.daemon.mqtt.protocol import Stamp, Stamper

log = logging.getLogger(__name__)

COMMANDS_PER_S = 50
COMMAND_BURST = 100
# More than the rate allows while a signed command is fresh, so none can be run again.
REMEMBERED_IDS = 1024
# Long enough for any retry; short enough that a script may start again from id 1.
ID_LIFE_S = 600.0

Mode = Literal["open", "signed", "off"]
Submit = Callable[[Command, Callable[[Reply], None]], None]


class SignedCommand(msgspec.Struct, frozen=True):
    id: str
    """The command's own, repeated so that a refusal to open it can be addressed."""
    answers: Stamp
    """From the receiver's latest announcement, so that a recording soon becomes useless."""
    command: msgspec.Raw


class _Probe(msgspec.Struct):
    signature: str | None = None


@dataclass
class _CommandRun:
    command: Command
    received_s: float
    reply: Reply | None = None


class CommandGate:
    def __init__(
        self,
        *,
        mode: Callable[[], Mode],
        signer: Signer | None,
        stamper: Stamper,
        submit: Submit,
        send_reply: Callable[[Reply], None],
    ) -> None:
        self._mode = mode
        self._signer = signer
        self._stamper = stamper
        self._submit = submit
        self._send_reply = send_reply
        self._tokens = float(COMMAND_BURST)
        self._counted_s = 0.0
        self._runs: dict[CommandId, _CommandRun] = {}

    def receive(self, message: MqttMessage, now_s: float) -> None:
        if message.replayed:
            log.info("ignoring a retained command on %s", message.topic)
            return
        if not message.payload:  # Someone is clearing a retained command.
            return
        try:
            payload = self._authentic(message, now_s)
            self._admit(now_s)
            self._run_once(parse_command(payload), now_s)
        except MessageError as error:
            self._send_reply(refusal(id_in(message.payload), error))

    def _authentic(self, message: MqttMessage, now_s: float) -> bytes:
        if self._mode() == "off":
            raise MessageError("this node takes no commands over MQTT (mqtt.commands: off)")
        if not _is_signed(message.payload):
            if self._mode() == "signed":
                raise MessageError(
                    "this node takes only signed commands: use placerd ctl, with the cluster "
                    "key and mqtt.commands: signed in its config"
                )
            return message.payload
        if self._signer is None:
            raise MessageError("this node has no cluster key to check the signature with")
        signed = self._signer.open(message.topic, message.payload, SignedCommand)
        if not self._stamper.is_fresh(signed.answers, now_s):
            raise MessageError("the signature is out of date")
        return bytes(signed.command)

    def _admit(self, now_s: float) -> None:
        earned = (now_s - self._counted_s) * COMMANDS_PER_S
        self._tokens, self._counted_s = min(COMMAND_BURST, self._tokens + earned), now_s
        if self._tokens < 1:
            raise MessageError(f"more than {COMMANDS_PER_S} commands per second")
        self._tokens -= 1

    def _run_once(self, command: Command, now_s: float) -> None:
        if command.id is None or isinstance(command, ShowStatus | Observe):
            self._submit(command, self._send_reply)
            return
        run = self._runs.get(command.id)
        if run is None or now_s - run.received_s > ID_LIFE_S:
            self._start(_CommandRun(command, now_s))
        elif run.command != command:
            raise MessageError(f"id {command.id!r} was already used for another command")
        elif run.reply:  # Otherwise the first is still running, and its reply serves both.
            self._send_reply(run.reply)

    def _start(self, run: _CommandRun) -> None:
        def finish(reply: Reply) -> None:
            run.reply = reply
            self._send_reply(reply)

        self._runs.pop(run.command.id, None)
        self._runs[run.command.id] = run
        if len(self._runs) > REMEMBERED_IDS:
            del self._runs[next(iter(self._runs))]
        self._submit(run.command, finish)


def _is_signed(payload: bytes) -> bool:
    try:
        return decode(payload, _Probe).signature is not None
    except MessageError:
        return False
