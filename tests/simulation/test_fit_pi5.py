import statistics

import pytest

from benchmarks import fit_pi5
from placerd.core.errors import PlacerdError
from placerd.simulation.boards import PI5, PI5_FAN

HEADER = "model,clock_mhz,threads,latency_ms,pmic_power_w\n"


def made_up_table(folder, **exponents):
    rows = (
        f"{model},{mhz},4,{50 * (2400 / mhz) ** exponent},"
        f"{(PI5.busy_at_w(1000 * mhz) - 0.5879) / 1.1451}\n"
        for model, exponent in exponents.items()
        for mhz in (1500, 1800, 2400)
    )
    path = folder / "pi5-clock-threads.csv"
    path.write_text(HEADER + "".join(rows))
    return path


def test_the_fit_recovers_a_boards_figures(tmp_path):
    kind = fit_pi5.fit_board(fit_pi5.read_runs(made_up_table(tmp_path, a=0.7, b=0.7)))
    fitted = (kind.clock_exponent, kind.busy_w, kind.memory_w)
    assert fitted == pytest.approx((0.7, PI5.busy_w, PI5.memory_w), abs=0.01)


def test_a_model_that_is_left_out_has_no_say_in_its_own_prediction(tmp_path):
    runs = fit_pi5.read_runs(made_up_table(tmp_path, a=0.5, b=0.5, odd=0.9))
    latency, power = fit_pi5.left_out_errors(runs)["odd"]
    assert latency == pytest.approx([1 - 0.625**0.4, 1 - 0.75**0.4])
    assert statistics.fmean(power) < 1e-6


@pytest.mark.parametrize(("exponent", "fits"), [(0.55, True), (0.9, False)])
def test_measurements_far_from_the_fit_fail_the_check(tmp_path, exponent, fits):
    assert fit_pi5.report_clocks(made_up_table(tmp_path, a=0.5, b=exponent)) == fits


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("a,2400,4,50,6\na,2400,4,51,6", "stands twice"),
        ("a,1500,4,50,6", "no row at the top clock"),
        ("a,3000,4,50,6", "no such clock"),
        ("a,2400,4,0,6", "above zero"),
        ("a,2400,4,50,6\na,1500,4,60,4", "needs two models"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused(tmp_path, rows, cause):
    (path := tmp_path / "table.csv").write_text(f"{HEADER}{rows}\n")
    with pytest.raises(PlacerdError, match=cause):
        fit_pi5.report_clocks(path)


def test_the_committed_cooling_is_the_fitted_one_and_puts_the_long_runs_in_order():
    assert fit_pi5.fit_heat_sink() == PI5_FAN
    assert fit_pi5.report_long_runs()
