"""Installs, upgrades and removes the systemd service."""

import contextlib
import logging
import os
import shutil
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from placerd.admin import doctor_host, readiness, rollback
from placerd.admin.install_files import (
    Choices,
    Layout,
    configure,
    packaged,
    replaced_files,
    write_file,
)
from placerd.admin.rollback import (
    CAMERA_DROP_IN,
    COMMAND,
    CURRENT_VENV,
    SERVICE,
    SYSUSERS,
    UNIT,
    USER,
    VENVS,
    run,
)
from placerd.controllers.clocks import limits
from placerd.core.errors import PlacerdError
from placerd.daemon.commands import control_socket
from placerd.daemon.config.file import salvage_config

log = logging.getLogger(__name__)

_LIMIT_FILES = "sys/devices/system/cpu/cpufreq/policy*/scaling_m??_freq"


def install(choices: Choices, *, start: bool) -> None:
    """Make this copy of placerd the service. If one is installed and this fails, that one stays."""
    with _installer():
        if start and not rollback.systemd_is_running():
            raise PlacerdError("systemd is not running here. To prepare an image, add --no-start.")
        rollback.undo_interrupted(restart=start)
        program = Path(sysconfig.get_path("scripts"), "placerd").resolve()
        if UNIT.exists() and COMMAND.exists():
            _upgrade(program, choices, start=start)
        else:
            _first_install(program, choices, start=start)
        if start:
            rollback.remove_unused_venvs()
    log.info("placerd is running." if start else "Start it with: systemctl restart placerd")


def uninstall() -> None:
    """Keeps the config, the key, the models, what was learned, and the user who owns them."""
    with _installer():
        config = salvage_config(None)
        if UNIT.exists():
            now = ["--now"] if rollback.systemd_is_running() else []
            run("systemctl", "disable", *now, SERVICE)
        # Stopping has restored the clocks, unless that failed; then nothing is removed.
        limits.restore(config.hardware.root, config.node.runtime_dir)
        for path in Path("/").glob(_LIMIT_FILES):
            os.chown(path, 0, -1)
        for path in (UNIT, CAMERA_DROP_IN, SYSUSERS):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            CAMERA_DROP_IN.parent.rmdir()
        for link in filter(Path.is_symlink, (COMMAND, CURRENT_VENV)):
            link.unlink()
        rollback.reload_units()
        rollback.remove_all_versions()
    kept = (Layout().config.parent, config.node.state_dir, Layout().models)
    log.info("Removed the service. Kept: %s", ", ".join(str(p) for p in kept if p.exists()))


@contextlib.contextmanager
def _installer() -> Iterator[None]:
    if os.geteuid() != 0:
        raise PlacerdError("this changes the system, so it needs root. Run it again with sudo.")
    os.umask(0o022)
    try:
        with rollback.exclusive():
            yield
    except rollback.InstallError as error:
        raise PlacerdError(str(error)) from None


def _first_install(program: Path, choices: Choices, *, start: bool) -> None:
    _configure(program, choices)
    for problem in doctor_host.pipeline_problems():
        log.warning("%s", problem)
    _switch_to(program, choices)
    if start:
        rollback.start_service()


def _upgrade(program: Path, choices: Choices, *, start: bool) -> None:
    """The running service is left alone until all that can be checked beside it has passed."""
    is_new_version = program != COMMAND.resolve()
    if is_new_version and (problems := doctor_host.pipeline_problems()):
        causes = "\n".join(problem.message for problem in problems)
        raise PlacerdError(f"{causes}\nThe installed version stays as it is.")
    with rollback.changing(replaced_files(Layout(), choices)) as change:
        _configure(program, choices)
        node = salvage_config(None).node
        if start:
            change.stop_service()
        # Only now, because the service saves what it has learned as it stops.
        change.snapshot.add(node.state_dir.glob(rollback.WEIGHTS_PATTERN))
        _switch_to(program, choices)
        if start:
            rollback.start_service()
            _wait_until_ready(node.control_socket)


def _configure(program: Path, choices: Choices) -> None:
    write_file(SYSUSERS, packaged("placerd.sysusers").encode())
    run("systemd-sysusers", SYSUSERS)
    # The user, not the group: that one is for people who may use the sockets.
    for secret in configure(Layout(), choices):
        shutil.chown(secret, USER)
    try:
        verdict = run(program, "check", user=USER)
    except (PermissionError, FileNotFoundError):
        raise PlacerdError(
            f"the user {USER} cannot run {program}. Use install.sh, which installs in {VENVS}."
        ) from None
    for line in verdict.splitlines():
        log.info("%s", line)


def _switch_to(program: Path, choices: Choices) -> None:
    _link(COMMAND, program)
    if program.is_relative_to(VENVS):
        _link(CURRENT_VENV, program.parents[1])
    write_file(UNIT, packaged("placerd.service").encode())
    if choices.camera:
        write_file(CAMERA_DROP_IN, packaged("camera.conf").encode())
    rollback.reload_units()
    run("systemctl", "enable", SERVICE)


def _wait_until_ready(socket_path: Path) -> None:
    log.info("Waiting until the service is ready.")
    try:
        readiness.wait_until_ready(
            lambda: control_socket.request(socket_path, {"command": "status"})["result"]
        )
    except PlacerdError as error:
        raise PlacerdError(
            f"the service did not become ready: {error}\n{rollback.recent_log()}"
        ) from None


def _link(link: Path, target: Path) -> None:
    if link != target:
        draft = link.with_suffix(".new")
        draft.unlink(missing_ok=True)
        draft.symlink_to(target)
        draft.replace(link)
