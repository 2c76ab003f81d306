"""placerd record"""

import contextlib
import math
import shlex
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from placerd.cli.parts.options import config_option, control_socket_path, json_option, print_json
from placerd.core.errors import PlacerdError

if TYPE_CHECKING:
    from placerd.admin.recording import Recording
    from placerd.daemon.status.status import Status

POLL_S = 0.25
# Longer than a worker or a daemon takes to restart.
PATIENCE_S = 30.0
HELD_BACK_ABOVE_RATIO = 0.05


@click.command()
@config_option
@click.option(
    "--seconds",
    type=click.IntRange(1, 7 * 86_400),
    default=600,
    show_default=True,
    help="For how long. Ctrl-C ends it sooner, and keeps what there is.",
)
@click.option("--model", metavar="NAME", help="Whose load.  [default: `default`, or the only one]")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    metavar="DIR",
    help="The folder for load.csv and traces.csv.",
)
@json_option
def record(
    config_path: Path | None, seconds: int, model: str | None, output: Path, as_json: bool
) -> None:
    """Save the running node's load and links, for `placerd evaluate` to replay."""
    from placerd.admin.recording import LOAD_FILE, TRACES_FILE, Recording

    fetch = partial(_fetch_status, control_socket_path(config_path))
    recording = Recording(fetch(), model)
    # Before the wait, so that a folder that cannot be made costs no time.
    output.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _follow(recording, fetch, seconds)
    finally:
        if recording.load:
            recording.save(output)
            click.echo(_summary(recording, output / LOAD_FILE, output / TRACES_FILE), err=True)
    if not recording.load:
        raise PlacerdError("the recording ended before its first second, so nothing is saved")
    if as_json:
        print_json(
            {
                "model": recording.model,
                "seconds": round(recording.seconds, 2),
                "frames": recording.frames,
                "links": list(recording.links),
                "load": output / LOAD_FILE,
                "traces": output / TRACES_FILE,
            }
        )


def _fetch_status(control_socket: Path) -> "Status":
    import msgspec

    from placerd.daemon.commands.control_socket import request
    from placerd.daemon.status.status import Status

    return msgspec.convert(request(control_socket, {"command": "status"})["result"], Status)


def _follow(recording: "Recording", fetch: Callable[[], "Status"], seconds: float) -> None:
    recorded_s, grown_s = -math.inf, time.monotonic()
    while recording.seconds < seconds:
        time.sleep(POLL_S)
        trouble = "the daemon has stopped counting frames; see `placerd status`"
        try:
            recording.add(fetch())
        except PlacerdError as error:
            trouble = str(error)
        if recording.seconds > recorded_s:
            recorded_s, grown_s = recording.seconds, time.monotonic()
        elif time.monotonic() - grown_s > PATIENCE_S:
            raise PlacerdError(f"the recording ends early: {trouble}")


def _summary(recording: "Recording", load: Path, traces: Path) -> str:
    lines = [f"Saved {recording.seconds:.0f} s, in which {recording.frames} frames were offered."]
    held_back_ratio = recording.blocked_s / recording.seconds
    if held_back_ratio > HELD_BACK_ABOVE_RATIO:
        lines.append(
            f"Frames waited for room {held_back_ratio:.0%} of the time. A camera's dropped frames "
            "are counted, but a client that waits would have sent more than the load shows."
        )
    if not recording.frames:
        lines.append(f"{load} holds no frames to replay.")
    if not recording.links:
        lines.append(f"{traces} holds no link to replay, since this node had no peer.")
    options = ["--load", str(load)] if recording.frames else []
    options += ["--traces", str(traces)] if recording.links else []
    if options:
        lines.append(f"To replay it: placerd evaluate {shlex.join(options)}")
    return "\n".join(lines)
