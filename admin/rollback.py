"""Takes the service back to the version that was installed before.

A *snapshot* is a folder with a copy of each file that an install may replace, under that file's
own path. While an install is under way its snapshot is `PENDING`. If the install succeeds, that
becomes `PREVIOUS`, which `install.sh --rollback` goes back to. If it does not, it is put back.

This must work when the installed version does not even import. So it uses the standard library
alone, and also runs as a script under the system's Python.
"""

import contextlib
import fcntl
import filecmp
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

log = logging.getLogger(__name__)

USER = "placerd"
SERVICE = "placerd.service"
COMMAND = Path("/usr/local/bin/placerd")
UNIT = Path("/etc/systemd/system", SERVICE)
CAMERA_DROP_IN = UNIT.with_suffix(".service.d") / "camera.conf"
SYSUSERS = Path("/etc/sysusers.d/placerd.conf")
CONFIG = Path("/etc/placerd/config.yaml")
VENVS = Path("/opt/placerd")
CURRENT_VENV = VENVS / "venv"
PENDING = VENVS / "pending"
PREVIOUS = VENVS / "previous"
# What makes one version the service, apart from its venv.
VERSION_FILES = (COMMAND, CURRENT_VENV, UNIT, CAMERA_DROP_IN, SYSUSERS)
WEIGHTS_PATTERN = "dqn*.safetensors"
SNAPSHOT_VERSION = 1

_LOCK = Path("/run/placerd-install.lock")
_UNDO_UNIT = UNIT.with_name("placerd-undo.service")
_UNDO_AT_BOOT = UNIT.parent / "multi-user.target.wants" / _UNDO_UNIT.name
_UNDO_UNIT_TEXT = """\
# Exists only during an upgrade. It waits for the installer to end, and undoes an upgrade that a
# kill or a power cut has left half done.
[Unit]
Description=placerd: undo an interrupted upgrade

[Service]
Type=exec
ExecStart="{python}" -I {script} --if-interrupted
"""
_READ_WEIGHTS = """
import pathlib, sys
from placerd.agents.checkpoint import read_checkpoint
read_checkpoint(pathlib.Path(sys.argv[1]))
"""


class InstallError(Exception):
    """Not a `PlacerdError`, which this module cannot import."""


class Snapshot:
    """Copies of files, and a record of those that did not exist."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._index = folder / "snapshot.json"

    @property
    def paths(self) -> list[Path]:
        if not self._index.exists():
            return []
        index = json.loads(self._index.read_text())
        if index["version"] != SNAPSHOT_VERSION:
            raise InstallError(f"a newer placerd wrote {self.folder}; use its install.sh.")
        return [Path(path) for path in index["paths"]]

    @property
    def program(self) -> Path:
        """The `placerd` command of the version that was installed."""
        return self.copy_of(COMMAND).resolve()

    def copy_of(self, path: Path) -> Path:
        return self.folder / path.relative_to("/")

    def add(self, paths: Iterable[Path]) -> None:
        paths = list(paths)
        for path in filter(os.path.lexists, paths):
            _copy(path, self.copy_of(path))
        index = {"version": SNAPSHOT_VERSION, "paths": [*map(str, [*self.paths, *paths])]}
        draft = self._index.with_suffix(".new")
        draft.write_text(json.dumps(index))
        draft.replace(self._index)

    def restore(self, path: Path) -> None:
        if os.path.lexists(self.copy_of(path)):
            _copy(self.copy_of(path), path)
        else:
            path.unlink(missing_ok=True)

    def restore_keeping_both(self, path: Path) -> None:
        """Restore a file that holds someone's work, and keep the present one beside it."""
        saved = self.copy_of(path)
        if not saved.exists() or (path.exists() and filecmp.cmp(path, saved, shallow=False)):
            return
        if path.exists():
            aside = path.with_name(f"{path.name}.undone-{time.strftime('%Y%m%d-%H%M%S')}")
            _copy(path, aside)
            log.warning("%s is as it was before the upgrade. The later one is %s.", path, aside)
        self.restore(path)


class Change:
    """A change to an installed service, which is undone unless it is completed."""

    def __init__(self) -> None:
        self.snapshot = Snapshot(PENDING)
        self.stopped_service = False

    def stop_service(self) -> None:
        """Stop it while its own version is still installed, to restore the clocks."""
        self.stopped_service = True
        run("systemctl", "stop", SERVICE)


@contextlib.contextmanager
def changing(paths: Iterable[Path]) -> Iterator[Change]:
    """Put the version's files and `paths` back if the block fails, or its process dies."""
    _begin([*VERSION_FILES, CONFIG, *paths])
    change = Change()
    try:
        _arm_undo_unit()
        yield change
    except BaseException:
        with _uninterrupted():
            _undo(restart=change.stopped_service)
        if change.stopped_service:
            log.warning("That failed, so placerd went back to %s.", _version(COMMAND))
        raise
    else:
        with _uninterrupted():
            _complete(change.snapshot)
    finally:
        # If even the undoing failed, the unit tries it again.
        if not PENDING.exists():
            _succeeds("systemctl", "stop", _UNDO_UNIT.name)
            _remove_undo_unit()


@contextlib.contextmanager
def exclusive(*, wait: bool = False) -> Iterator[None]:
    """Be the only installer, and outlast the terminal: it may be an SSH session on Wi-Fi."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL if wait else signal.default_int_handler)
    _LOCK.touch(0o600)
    with _LOCK.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise InstallError("another install is under way. Wait for it to end.") from None
        yield


def undo_interrupted(*, restart: bool) -> bool:
    """Undo a change whose process died. Returns whether there was one."""
    interrupted = PENDING.exists()
    if interrupted:
        with _uninterrupted():
            _undo(restart=restart)
        log.warning("An upgrade was interrupted, so placerd went back to %s.", _version(COMMAND))
    _remove_undo_unit()
    return interrupted


def roll_back() -> None:
    """Go back to `PREVIOUS`. The config and the learned weights stay, if it can read them."""
    previous = Snapshot(PREVIOUS)
    if not (previous.paths and previous.program.exists()):
        raise InstallError("there is no previous version to go back to. Nothing was changed.")
    program = previous.program
    run(program, "--version")  # An upgrade of the system may have taken its Python away.
    weights = [path for path in previous.paths if _is_weights(path)]
    with changing([]) as change:
        if not _succeeds(program, "check", user=USER):
            previous.restore_keeping_both(CONFIG)
            run(program, "check", user=USER)
        if systemd_is_running():
            change.stop_service()
        change.snapshot.add(weights)
        _restore_unreadable_weights(previous)
        for path in VERSION_FILES:
            # --camera is an option like the others, so it stays.
            if path != CAMERA_DROP_IN or previous.copy_of(path).exists():
                previous.restore(path)
        reload_units()
        if systemd_is_running():
            start_service()
    _discard(PREVIOUS)
    log.info("Went back to %s.", _version(COMMAND))


def remove_unused_venvs() -> None:
    """install.sh makes a new one each time. The current and the previous one stay."""
    used = (COMMAND.resolve(), Snapshot(PREVIOUS).program)
    for venv in VENVS.glob("venv-*"):
        if not any(program.is_relative_to(venv.resolve()) for program in used):
            shutil.rmtree(venv)


def remove_all_versions() -> None:
    _remove_undo_unit()
    for snapshot in (PENDING, PREVIOUS):
        _discard(snapshot)
    remove_unused_venvs()
    with contextlib.suppress(OSError):
        VENVS.rmdir()


def systemd_is_running() -> bool:
    return Path("/run/systemd/system").is_dir()


def reload_units() -> None:
    if systemd_is_running():
        run("systemctl", "daemon-reload")


def start_service() -> None:
    try:
        run("systemctl", "restart", SERVICE)
    except InstallError:
        raise InstallError(f"the service did not start:\n{recent_log()}") from None


def recent_log() -> str:
    return run("journalctl", "--unit", SERVICE, "--lines", "12", "--output", "cat")


def run(*command: str | Path, user: str | None = None) -> str:
    """Run a program to its end, and return what it printed."""
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
        cwd="/",
        env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "ORT_DISABLE_TELEMETRY": "1"},
        user=user,
        group=user,
        extra_groups=[] if user else None,
    )
    if done.returncode:
        who = f" as the user {user}" if user else ""
        raise InstallError(f"`{' '.join(map(str, command))}` failed{who}:\n{done.stdout.strip()}")
    return done.stdout.strip()


def _succeeds(*command: str | Path, user: str | None = None) -> bool:
    try:
        run(*command, user=user)
    except (InstallError, OSError):
        return False
    return True


def _version(program: Path) -> str:
    with contextlib.suppress(InstallError, OSError):
        return f"version {run(program, '--version').split()[-1]}"
    return str(program.resolve())


def _begin(paths: list[Path]) -> None:
    draft = PENDING.with_suffix(".new")
    shutil.rmtree(draft, ignore_errors=True)
    VENVS.mkdir(parents=True, exist_ok=True)
    draft.mkdir(mode=0o700)
    Snapshot(draft).add(paths)
    shutil.copy(__file__, draft)
    draft.rename(PENDING)


def _complete(snapshot: Snapshot) -> None:
    _flush()
    if snapshot.program == COMMAND.resolve():
        _discard(PENDING)  # Only options changed, so the way back is still the same.
        return
    _discard(PREVIOUS)
    PENDING.rename(PREVIOUS)
    # Replaced secrets and models were saved only for a failure.
    previous = Snapshot(PREVIOUS)
    for path in previous.paths:
        if path not in (*VERSION_FILES, CONFIG) and not _is_weights(path):
            previous.copy_of(path).unlink(missing_ok=True)
    _flush()


def _undo(*, restart: bool) -> None:
    snapshot = Snapshot(PENDING)
    if restart:
        _succeeds("systemctl", "stop", SERVICE)
    for path in snapshot.paths:
        if path == CONFIG:
            snapshot.restore_keeping_both(path)
        elif not _is_weights(path):
            snapshot.restore(path)
    _restore_unreadable_weights(snapshot)
    _flush()
    _discard(PENDING)
    reload_units()
    if restart and not _succeeds("systemctl", "restart", SERVICE):
        log.error("The version that was put back does not start either:\n%s", recent_log())


def _is_weights(path: Path) -> bool:
    return path.match(WEIGHTS_PATTERN)


def _restore_unreadable_weights(snapshot: Snapshot) -> None:
    """A later version may have saved them in a format that the snapshot's does not know."""
    python = snapshot.program.with_name("python")
    for path in filter(_is_weights, snapshot.paths):
        if not _succeeds(python, "-I", "-c", _READ_WEIGHTS, path, user=USER):
            snapshot.restore_keeping_both(path)


def _arm_undo_unit() -> None:
    python, script = Path(sys.executable).resolve(), PENDING / Path(__file__).name
    _UNDO_UNIT.write_text(_UNDO_UNIT_TEXT.format(python=python, script=script))
    _UNDO_AT_BOOT.parent.mkdir(exist_ok=True)
    _UNDO_AT_BOOT.symlink_to(_UNDO_UNIT)
    _flush()
    if systemd_is_running():
        reload_units()
        run("systemctl", "start", _UNDO_UNIT.name)


def _remove_undo_unit() -> None:
    if _UNDO_UNIT.exists():
        _UNDO_AT_BOOT.unlink(missing_ok=True)
        _UNDO_UNIT.unlink()
        reload_units()


def _copy(source: Path, target: Path) -> None:
    """Copy a file or link with its owner and mode. The target is never half written."""
    draft = target.with_name(f".{target.name}.new")
    target.parent.mkdir(parents=True, exist_ok=True)
    run("cp", "--archive", "--remove-destination", "--no-target-directory", source, draft)
    draft.replace(target)


def _discard(folder: Path) -> None:
    """Renames first, so that a power cut cannot leave part of a snapshot."""
    trash = folder.with_suffix(".old")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(trash))


def _flush() -> None:
    run("sync", "--file-system", VENVS, UNIT.parent)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not stop the way back."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    handlers = [signal.signal(number, signal.SIG_IGN) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    os.umask(0o022)
    if_interrupted = "--if-interrupted" in sys.argv
    try:
        with exclusive(wait=if_interrupted):
            if not undo_interrupted(restart=systemd_is_running()) and not if_interrupted:
                roll_back()
            if not if_interrupted:
                remove_unused_venvs()
    except (InstallError, OSError) as error:
        sys.exit(f"placerd: cannot roll back: {error}")


if __name__ == "__main__":
    main()
