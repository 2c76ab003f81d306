import numpy as np
import pytest

from placerd.core.errors import PlacerdError
from placerd.simulation.held_out import evaluation_scenarios
from placerd.simulation.held_out_loads import held_out_loads
from placerd.simulation.loads import draw_load, peak_fps, read_load, with_peak
from placerd.simulation.traces import Trace


def read(tmp_path, text):
    (tmp_path / "load.csv").write_text(text)
    return read_load(tmp_path / "load.csv")


@pytest.mark.parametrize(
    "text",
    [
        "time_s,fps\n0,2.5\n1,0\n2,7\n",
        "\ufefffps,camera,time_s\r\n7,door,1700000002\r\n2.5,door,1700000000\r\n0,,1700000001\r\n",
        "Front door\n\nTime (s);FPS\n0;2,5\n1;0\n1;0\n2;7\nTotal;9,5\n",
    ],
)
def test_a_load_is_read_as_people_save_it(tmp_path, text):
    assert read(tmp_path, text) == Trace.evenly([2.5, 0, 7])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("0,1\n1,-2\n", "line 3: fps cannot be negative"),
        ("0,1\n0,2\n", "line 3: a second rate for time 0"),
        ("0,0\n1,0\n", "holds no frames"),
        ("0,1\n1,many\n", "line 3: fps must be a number"),
        ("0,1\n1e9,1\n", "time_s must be in seconds"),
    ],
)
def test_a_load_that_could_be_misread_is_refused(tmp_path, rows, cause):
    with pytest.raises(PlacerdError, match=cause):
        read(tmp_path, f"time_s,fps\n{rows}")


@pytest.mark.parametrize(
    ("load", "fps"),
    [
        (Trace.evenly([1] * 900 + [10] * 99 + [1000]), 10),
        (Trace.evenly([8, 0] * 50, step_s=0.5), 4),
        (Trace.evenly([0] * 999 + [5]), 5),
        (Trace.evenly([0] * 594 + [5] * 6), 5),
        (Trace.constant(3), 3),
    ],
    ids=["an outlier", "half seconds", "one busy second", "one visit in ten minutes", "one row"],
)
def test_the_peak_is_the_99th_percentile_second(load, fps):
    assert peak_fps(load) == pytest.approx(fps)
    assert peak_fps(with_peak(load, 6)) == pytest.approx(6)


def test_training_loads_range_from_idle_for_minutes_to_never_idle():
    rng = np.random.default_rng(0)
    loads = [draw_load(rng) for _ in range(40)]
    silences_s = [
        max((held_s for held_s, fps in load.pieces(0, 300) if not fps), default=0) for load in loads
    ]
    assert (min(silences_s), max(silences_s) > 120) == (0, True)
    assert [peak_fps(load) for load in loads] == pytest.approx([1] * 40)


def test_a_load_replaces_each_scenarios_own_and_its_target():
    for scenario in evaluation_scenarios("energy", 1, loads=held_out_loads(1), load_peak_ratio=2):
        head_fps = scenario.workload.capacity_fps(scenario.nodes[0].kind)
        assert peak_fps(scenario.offered_fps) == pytest.approx(2 * head_fps, rel=0.1)
        assert scenario.goal.target_fps is None


@pytest.mark.parametrize(("duration_s", "starts_quietly"), [(180, False), (300, True)])
def test_a_recording_that_starts_quietly_gives_no_empty_run(duration_s, starts_quietly):
    load = Trace.evenly([0] * 200 + [5] * 20 + [0] * 380)
    for scenario in evaluation_scenarios("energy", 0, loads=[load], duration_s=duration_s):
        assert scenario.offered_fps.mean(0, scenario.duration_s) > 0
        assert (scenario.offered_fps.at(0) == 0) == starts_quietly
