import subprocess
import sys
from typing import get_args

import pytest
from msgspec.structs import replace
from rich.console import Console

from placerd.cli.parts.status_view import render
from placerd.core.board import Fan
from placerd.core.plan import Route
from placerd.core.prediction import Bottleneck
from placerd.core.problem import Problem
from placerd.daemon.status.status import EngineStatus, FrameStatus
from placerd.pipeline.protocol.engine_setup import RaceEntry
from tests.support.statuses import (
    GUEST,
    bare_status,
    head_status,
    model_state,
    peer_status,
    plan_status,
)


def shown(status, width=100):
    console = Console(width=width, color_system=None)
    with console.capture() as capture:
        console.print(render(status))
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def test_caps_and_waiting_are_shown():
    frames = FrameStatus(arrival_latency_ms=210, latency_p95_ms=480, backlog=2)
    caps = {"capped_by": ("power",), "duty_ratio": 0.3, "persisted": {"max_power_w": 6}}
    lines = shown(head_status(frames=frames, **caps), width=160)
    assert "From arrival: 210 ms each, 95% within 480 ms; backlog 2" in lines
    assert "Capped at 15 frames/s by max_fps" in lines
    assert 'Kept after a restart: {"max_power_w":6}' in lines
    assert any(line.endswith("power cap 6 W, works 30% of the time") for line in lines)


def test_a_row_says_who_the_node_works_for():
    lines = shown(head_status(guests=(GUEST,)), width=120)
    assert "porch 61.5/75 1200/1400 90% ~5.2 W - serves gate: wants 25%, may have 50%" in lines


def test_each_node_has_a_row():
    lines = shown(head_status(peers=(peer_status(throttled=("under_voltage",)),)))
    assert "porch 61.5/75 1200/1400 90% ~5.2 W -" in lines
    assert "shed 61.5/75 1200/1400 90% ~5.2 W 80.0 Mbit/s serves porch" in lines
    assert "2.5 ms firmware: under voltage" in lines


def test_each_model_shows_its_engine_and_the_race():
    race = (
        RaceEntry(parallel_frames=4, lone_threads=4, fps=21.0, lone_ms=80.0),
        RaceEntry(engine="openvino", agrees=False, note="it is wrong"),
    )
    served = EngineStatus(threads=2, lone_threads=2, is_racing=True, race=race, notes=("why",))
    lines = shown(head_status(served_engines={"birds": served}), width=120)
    first = lines.index(
        "Model default runs on onnxruntime, 4 slots of 1 thread (4 for a lone frame)"
    )
    assert lines[first + 1 : first + 5] == [
        "Model birds runs on onnxruntime, 1 slot of 2 threads; racing for a faster setup",
        "raced onnxruntime, 4 slots of 1 thread (4 for a lone frame): 21.0 frames/s, 80.0 ms alone",
        "raced openvino, 1 slot of 1 thread: it is wrong",
        "why",
    ]


def test_fans_are_shown_for_this_node_and_its_peers():
    fan = Fan(name="fan1", rpm=5400, duty_ratio=0.49)
    jammed = Fan(name="fan1", rpm=0, duty_ratio=0.98, stopped=True)
    lines = shown(head_status(fans=(fan,), peers=(peer_status(fans=(jammed,)),)))
    assert "porch 61.5/75 1200/1400 90% ~5.2 W - fan 5400 rpm" in lines
    assert "2.5 ms fan stopped" in lines


def test_each_model_is_shown_by_name_with_its_own_plan():
    status = head_status()
    models = {
        "people": model_state(status),
        "[b]irds": model_state(status, name="b", plan=plan_status(Route.whole("shed", 14))),
        "bats": model_state(status, name="c", blocks=None, plan=None, error="it is damaged"),
    }
    lines = shown(head_status(models=models))
    assert "Model [b]irds: b (14 blocks), policy dqn, objective throughput" in lines
    assert "Model bats: c cannot be loaded" in lines
    plans = [line.split()[1] for line in lines if line.startswith("now ")]
    assert plans == ["porch[0:6]", "shed[0:14]"]


def test_the_plan_stands_beside_its_runners_up_with_their_predictions():
    lines = shown(head_status())
    assert "now porch[0:6] > shed[6:14] zstd porch 1400 12.5 140 10.4 71 link" in lines
    assert "#2 porch[0:14] porch 1400 7.3 140 10.4 71 heat" in lines


@pytest.mark.parametrize("cause", sorted(set(get_args(Bottleneck)) - {"demand"}))
def test_it_says_what_holds_the_plan_back(cause):
    plan = plan_status(Route.whole("porch", 14), bottleneck=cause)
    [why] = [line for line in shown(head_status(plan=plan)) if line.startswith("Held back")]
    assert cause in why


def test_runners_up_that_would_look_alike_are_shown_once():
    whole = Route.whole("porch", 14)
    alike = [plan_status(replace(whole, share=share)) for share in (0.591, 0.593)]
    lines = shown(head_status(runners_up=tuple(alike)))
    assert [line.split()[0] for line in lines if line.startswith("#")] == ["#2"]


def test_pause_overrides_and_a_missed_target_show():
    lines = shown(head_status(paused=True, overrides={"split": 3}, target_met=False))
    assert lines[1].startswith("Paused")
    assert {'Overrides: {"split":3}', "Target (10 frames/s): missed"} <= set(lines)


def test_a_node_with_nothing_to_report_and_a_plan_with_no_prediction_still_draw():
    assert "porch -/75 - 90% ~5.2 W -" in shown(bare_status())
    assert "No node can run the model now." in shown(head_status(plan=plan_status()))
    unpredicted = replace(plan_status(Route.whole("porch", 14)), predicted=None)
    assert "now porch[0:14] porch 1400" in shown(head_status(plan=unpredicted))


def test_showing_the_status_loads_no_heavy_library():
    modules = (
        "placerd.cli.parts.status_view, placerd.daemon.config.file, "
        "placerd.daemon.commands.control_socket"
    )
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert not {"numpy", "onnx", "onnxruntime", "torch", "cryptography"} & set(loaded)


def test_text_from_outside_is_neither_markup_nor_control_codes():
    status = head_status(
        peers=(peer_status(node="[/red]"),), problems=(Problem(code="x", message="\x1b[2J[b]"),)
    )
    text = "\n".join(shown(status))
    assert "[/red]" in text
    assert "! \\x1b[2J[b]" in text
