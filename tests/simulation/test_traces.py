import numpy as np
import pytest

from benchmarks.fit_simulator import fit_cooling, fit_link, simulated_rms_c
from placerd.core.errors import PlacerdError
from placerd.simulation.boards import COOLINGS
from placerd.simulation.traces import LINK_KINDS, Trace, read_traces

CLEAN = "trace,time_s,mbps\nhall,0,12.5\nhall,1,1250.25\nhall,2,0\n"
HALL = {"hall": Trace.evenly([12.5, 1250.25, 0])}


def read(tmp_path, content):
    path = tmp_path / "links.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_traces(path)


def test_a_trace_is_averaged_across_its_samples_and_its_end():
    trace = Trace((0.0, 1.0), (10.0, 40.0), length_s=3.0)
    assert (trace.at(4.5), trace.mean(2.5, 1.0), trace.mean(0, 30)) == pytest.approx((40, 25, 30))
    assert trace.from_sample(1) == Trace((0.0, 2.0), (40.0, 10.0), length_s=3.0)


def test_made_up_links_have_the_statistics_that_they_were_fitted_to():
    kind, rng = LINK_KINDS["bus"], np.random.default_rng(0)
    fitted = fit_link([kind.draw(rng, 2000) for _ in range(20)])
    for name in ("median_mbps", "drift_spread", "drift_time_s", "jitter_spread", "dropout_s"):
        assert getattr(fitted, name) == pytest.approx(getattr(kind, name), rel=0.2)


def test_a_fit_recovers_a_heating_curve_that_the_simulator_then_follows():
    times_s = np.arange(0.0, 600, 2)
    on_s, off_s = np.clip(times_s - 150, 0, None), np.clip(times_s - 450, 0, None)
    log_c = 45 + sum(
        rise_c * (np.exp(-off_s / time_s) - np.exp(-on_s / time_s))
        for rise_c, time_s in ((10, 5), (20, 100))
    )
    # The curve leaves out the seconds for which ondemand keeps the clock up after the load.
    assert simulated_rms_c(fit_cooling(times_s, log_c), times_s, log_c) < 0.25
    assert simulated_rms_c(COOLINGS["rpi4b-flirc"], times_s, log_c) > 5


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\nTrace;Time (s);Mbps\nhall;0;12,5\nhall;1;1.250,25\nhall;2;0\n",
        "Büro, Mai\n\n".encode("cp1252") + CLEAN.encode() + b",,\nTotal,3,1262.75\n",
        'mbps, note, time_s, trace\n12.5,,100,hall\n"1,250.25",fast,101,\n0,,102,\n',
        "trace,time_s,mbps\nhall,2,0\nhall,1,1250.25\nhall,0,10\nhall,0,15\n",
    ],
    ids=["clean", "windows", "unicode-text", "german", "title-and-total", "merged", "newest-first"],
)
def test_traces_are_read_as_spreadsheets_save_them(tmp_path, content):
    assert read(tmp_path, content) == HALL


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no column time_s"),
        ("time_s,speed\n0,1\n", "no column mbps"),
        ("time_s,mbps\n", "no rows"),
        ("time_s,mbps\n0,1\n1,n/a\n", "line 3: mbps must be a number"),
        ("time_s,mbps\n#DIV/0!,1\n", "line 2: time_s must be a number"),
        ("time_s,mbps\n0,\n", "line 2: mbps is empty"),
        ("time_s,mbps\n0,-4\n", "line 2: mbps cannot be negative"),
        ("time_s,mbps\n0,1,5\n", "line 2: 3 cells"),
        ("time_s;mbps\n0;1.234\n", "decimals or thousands"),
        ("time_s,mbps\n0,1\n1,2\n0,3\n", "line 4: a second rate"),
        (b"PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(PlacerdError, match=cause):
        read(tmp_path, content)


def test_names_that_differ_only_in_case_are_one_trace(tmp_path):
    path = tmp_path / "traces.csv"
    path.write_text("trace,time_s,mbps\nHall,0,10\nhall,1,20\n")
    assert read_traces(path) == {"Hall": Trace.evenly([10, 20])}
