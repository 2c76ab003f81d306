"""Carries out operators' commands. They queue up from any thread, and run on the agent's."""

import concurrent.futures
import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from placerd.core.errors import PlacerdError
from placerd.core.names import BUILT_IN_POLICIES, main_model, pick_model
from placerd.core.observation import Observation
from placerd.core.plan import Pin
from placerd.core.validation import check_pin
from placerd.daemon.children.sources import Sources
from placerd.daemon.commands import commands
from placerd.daemon.commands.commands import Command, Reply, id_in, parse_command, refusal
from placerd.daemon.commands.settings import Settings, clocks_only, pin_from
from placerd.daemon.config.config import Config
from placerd.daemon.config.file import changed_keys, load_config
from placerd.daemon.config.reload import merge_reloadable
from placerd.daemon.own_models import OwnModels
from placerd.daemon.planning.head import HeadPlanner
from placerd.daemon.status.status import Status
from placerd.support.logs import set_level

log = logging.getLogger(__name__)

MAX_WAITING = 256
ANSWER_WITHIN_S = 10.0

Respond = Callable[[Reply], None]


class CommandQueue:
    def __init__(
        self,
        settings: Settings,
        models: OwnModels,
        sources: Sources,
        *,
        config_path: Path | None,
        status: Callable[[], Status],
        wake: Callable[[], None],
        prepare: Callable[[Config], None] = lambda _config: None,
        on_reloaded: Callable[[Config], None] = lambda _config: None,
    ) -> None:
        """`prepare` gets a reloaded config before it applies, and may refuse it by raising."""
        self._prepare = prepare
        self._settings = settings
        self._models = models
        self._sources = sources
        self._on_reloaded = on_reloaded
        self._config_path = config_path
        self._status = status
        self._wake = wake
        self._waiting: queue.Queue[tuple[Command, Respond]] = queue.Queue(MAX_WAITING)
        self._replies: list[tuple[Reply, Respond]] = []
        self._closed = threading.Event()
        self._reload_waits = threading.Event()

    def submit(self, command: Command, respond: Respond) -> None:
        if isinstance(command, commands.ShowStatus):
            # Answered here, so that it works even when the agent is stuck.
            respond(Reply(id=command.id, ok=True, result=self._status()))
            return
        try:
            self._waiting.put_nowait((command, respond))
        except queue.Full:
            respond(refusal(command.id, "too many commands are waiting"))
        self._wake()
        if self._closed.is_set():
            self.close()

    def reload_soon(self) -> None:
        """Reload, with no reply. Requests that come before it has run are merged."""
        if not self._reload_waits.is_set():
            self._reload_waits.set()
            self._wake()

    def close(self) -> None:
        """Refuse what is waiting and what is still to come. Call once the agent has stopped."""
        self._closed.set()
        for command, respond in self._take_waiting():
            respond(refusal(command.id, "the daemon is stopping"))

    def answer(self, payload: bytes) -> bytes:
        """Run a command as it came from the control socket, and wait for its reply."""
        reply: concurrent.futures.Future[Reply] = concurrent.futures.Future()
        try:
            self.submit(parse_command(payload), reply.set_result)
            return msgspec.json.encode(reply.result(ANSWER_WITHIN_S))
        except PlacerdError as error:
            return msgspec.json.encode(refusal(id_in(payload), error))
        except TimeoutError:
            busy = "the daemon is busy; the command may still take effect"
            return msgspec.json.encode(refusal(id_in(payload), busy))

    def run_waiting(self, now_s: float) -> None:
        if self._reload_waits.is_set():
            self._reload_waits.clear()
            self.submit(commands.Reload(), lambda _reply: None)
        for command, respond in self._take_waiting():
            try:
                reply = Reply(id=command.id, ok=True, result=self._run(command, now_s))
            except PlacerdError as error:
                reply = refusal(command.id, error)
            except Exception as error:
                log.exception("a command failed")
                reply = refusal(command.id, f"internal error: {error!r}")
            self._replies.append((reply, respond))

    def send_replies(self) -> None:
        """Call once the status shows what the commands did."""
        replies, self._replies = self._replies, []
        for reply, respond in replies:
            respond(reply)

    def _take_waiting(self) -> Iterator[tuple[Command, Respond]]:
        with contextlib.suppress(queue.Empty):
            for _ in range(self._waiting.qsize()):
                yield self._waiting.get_nowait()

    def _run(self, command: Command, now_s: float) -> object:
        settings = self._settings
        match command:
            case commands.Observe():
                return self._observation(command.model)
            case commands.Reload():
                return self._reload()
            case commands.SaveCheckpoint():
                return {
                    "path": str(self._planner(main_model(settings.models)).policy.save_checkpoint())
                }
            case commands.Stop() | commands.Start():
                stopped = isinstance(command, commands.Stop)
                self._sources.set_stopped(command.source, stopped=stopped)
                return {"stopped": self._sources.stopped}
            case commands.Pause() | commands.Resume():
                settings.paused = isinstance(command, commands.Pause)
            case commands.SetPin():
                self._check_pin(pin_from(command), command.model)
                settings.set_pin(command, now_s)
            case commands.Unpin():
                settings.unpin(self._named(command.model))
            case commands.Set():
                self._set(command)
            case commands.Unset():
                self._unset(command)
        log.debug("ran %s", command)
        return {"paused": settings.paused, "overrides": settings.overrides}

    def _named(self, model: str | None) -> str | None:
        """Raises unless `model` is None, or the name of a model."""
        return None if model is None else pick_model(self._settings.models, model)

    def _planner(self, model: str | None) -> HeadPlanner:
        if not self._settings.models:
            raise PlacerdError(f"{self._settings.config.node.id} has no model; ask the head")
        return self._models.by_name[pick_model(self._settings.models, model)].planner

    def _observation(self, model: str | None) -> Observation:
        observation = self._planner(model).observation
        if observation is None:
            raise PlacerdError("the model is not loaded yet")
        return observation

    def _check_pin(self, pin: Pin, model: str | None) -> None:
        """Any node can pin its own frequency. The rest is part of a plan."""
        if model is None and pin == clocks_only(pin):
            model = main_model(self._settings.models)
        if pin != Pin(frequency_khz=pin.frequency_khz):
            check_pin(pin, self._observation(model))
        self._named(model)

    def _set(self, command: commands.Set) -> None:
        settings, model = self._settings, self._named(command.model)
        changes = settings.checked_changes(command)
        if command.policy not in (msgspec.UNSET, *BUILT_IN_POLICIES):
            raise PlacerdError(f"policy must be one of {', '.join(BUILT_IN_POLICIES)}")
        if command.persist:
            settings.persist(changes, model)
        if command.policy is not msgspec.UNSET:
            names = settings.models if model is None else [model]
            self._models.use_policies(dict.fromkeys(names, command.policy), settings.config)
        settings.change(changes, model)

    def _unset(self, command: commands.Unset) -> None:
        settings = self._settings
        keys = commands.SET_KEYS if command.key is msgspec.UNSET else command.key
        settings.unset({keys} if isinstance(keys, str) else set(keys), self._named(command.model))
        policies = {name: settings.policy(name) for name in settings.models}
        self._models.use_policies(policies, settings.config)

    def _reload(self) -> dict[str, list[str]]:
        running = self._settings.config
        try:
            new = load_config(self._config_path, check_files=True, isolate_models=True)
            merged = merge_reloadable(running, new)
            self._prepare(merged)
            self._models.configure(merged)
        except PlacerdError as error:
            log.error("keeping the old config: %s", error)
            raise
        self._settings.adopt(merged)
        self._sources.configure(merged)
        self._on_reloaded(merged)
        set_level(merged.node.log_level)
        applied, left = changed_keys(running, merged), changed_keys(merged, new)
        log.info("reloaded the config; changed: %s", ", ".join(applied) or "nothing")
        if left:
            log.warning("these keys need a restart: %s", ", ".join(left))
        return {"applied": applied, "needs_restart": left}
