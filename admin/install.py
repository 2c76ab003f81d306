"""Installs, upgrades and removes the systemd service."""

import contextlib
import logging
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from placerd.admin.install_files import Choices, Layout, configure, packaged, write_file
from placerd.controllers.clocks import limits
from placerd.core.errors import PlacerdError
from placerd.daemon.config.file import salvage_config

log = logging.getLogger(__name__)

_USER = "placerd"
_SERVICE = "placerd.service"
_COMMAND = Path("/usr/local/bin/placerd")
_UNIT = Path("/etc/systemd/system", _SERVICE)
_CAMERA_DROP_IN = _UNIT.with_suffix(".service.d") / "camera.conf"
_SYSUSERS = Path("/etc/sysusers.d/placerd.conf")
_VENVS = Path("/opt/placerd")
_CURRENT_VENV = _VENVS / "venv"
_LIMIT_FILES = "sys/devices/system/cpu/cpufreq/policy*/scaling_m??_freq"


def install(choices: Choices, *, start: bool) -> None:
    """Make this copy of placerd the service. A running one is left alone until all is in place."""
    _require_root()
    if start and not _systemd_is_running():
        raise PlacerdError("systemd is not running here. To prepare an image, add --no-start.")
    os.umask(0o022)
    program = Path(sysconfig.get_path("scripts"), "placerd").resolve()
    write_file(_SYSUSERS, packaged("placerd.sysusers").encode())
    _run("systemd-sysusers", _SYSUSERS)
    # The user, not the group: that one is for people who may use the sockets.
    for secret in configure(Layout(), choices):
        shutil.chown(secret, _USER)
    for line in _check_as_service(program).splitlines():
        log.info("%s", line)

    _link(_COMMAND, program)
    if program.is_relative_to(_VENVS):
        _link(_CURRENT_VENV, program.parents[1])
    write_file(_UNIT, packaged("placerd.service").encode())
    if choices.camera:
        write_file(_CAMERA_DROP_IN, packaged("camera.conf").encode())
    _reload_units()
    _run("systemctl", "enable", _SERVICE)
    if start:
        _restart()
        _remove_venvs(keep=program)
    log.info("placerd is running." if start else "Start it with: systemctl restart placerd")


def uninstall() -> None:
    """Keeps the config, the key, the models, what was learned, and the user who owns them."""
    _require_root()
    config = salvage_config(None)
    if _UNIT.exists():
        _run("systemctl", "disable", *(["--now"] if _systemd_is_running() else []), _SERVICE)
    # Stopping has restored the clocks, unless that failed; then nothing is removed.
    limits.restore(config.hardware.root, config.node.runtime_dir)
    for path in Path("/").glob(_LIMIT_FILES):
        os.chown(path, 0, -1)
    for path in (_UNIT, _CAMERA_DROP_IN, _SYSUSERS):
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        _CAMERA_DROP_IN.parent.rmdir()
    for link in filter(Path.is_symlink, (_COMMAND, _CURRENT_VENV)):
        link.unlink()
    _reload_units()
    _remove_venvs(keep=None)
    kept = (Layout().config.parent, config.node.state_dir, Layout().models)
    log.info("Removed the service. Kept: %s", ", ".join(str(p) for p in kept if p.exists()))


def _require_root() -> None:
    if os.geteuid() != 0:
        raise PlacerdError("this changes the system, so it needs root. Run it again with sudo.")


def _systemd_is_running() -> bool:
    return Path("/run/systemd/system").is_dir()


def _reload_units() -> None:
    if _systemd_is_running():
        _run("systemctl", "daemon-reload")


def _check_as_service(program: Path) -> str:
    try:
        return _run(program, "check", user=_USER)
    except (PermissionError, FileNotFoundError):
        raise PlacerdError(
            f"the user {_USER} cannot run {program}. Use install.sh, which installs in {_VENVS}."
        ) from None


def _restart() -> None:
    try:
        _run("systemctl", "restart", _SERVICE)
    except PlacerdError:
        journal = _run("journalctl", "--unit", _SERVICE, "--lines", "12", "--output", "cat")
        raise PlacerdError(f"installed, but the service did not start:\n{journal}") from None


def _link(link: Path, target: Path) -> None:
    if link != target:
        draft = link.with_suffix(".new")
        draft.unlink(missing_ok=True)
        draft.symlink_to(target)
        draft.replace(link)


def _remove_venvs(*, keep: Path | None) -> None:
    """install.sh makes a new one each time, so that a failed upgrade harms nothing."""
    for venv in _VENVS.glob("venv-*"):
        if not (keep and keep.is_relative_to(venv)):
            shutil.rmtree(venv)
    with contextlib.suppress(OSError):
        _VENVS.rmdir()


def _run(*command: str | Path, user: str | None = None) -> str:
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
        cwd="/",
        env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
        user=user,
        group=user,
        extra_groups=[] if user else None,
    )
    if done.returncode:
        who = f" as the user {user}" if user else ""
        raise PlacerdError(f"`{' '.join(map(str, command))}` failed{who}:\n{done.stdout.strip()}")
    return done.stdout.strip()
