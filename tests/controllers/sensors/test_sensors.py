import os
import shutil

import pytest

from placerd.controllers.sensors import meters, poller
from placerd.controllers.sensors.temperature import Thermometer
from placerd.core.errors import ConfigError
from tests.support.boards import (
    CPU_TEMPERATURE,
    CPUFREQ,
    codes,
    limits_khz,
    make_board,
    open_board,
    put,
    set_temperature,
    tick,
)

RAPL = "sys/class/powercap/intel-rapl:0/energy_uj"


@pytest.mark.parametrize(
    ("name", "temperature_c", "ranges_mhz", "power_source"),
    [
        ("pi3b-plus", 62.8, [(600, 1400)], "estimated"),
        ("pi4b", 35.0, [(600, 1500)], "estimated"),
        ("pi5", 44.6, [(1500, 2400)], "estimated"),
        ("jetson-orin-nano", 49.5, [(115.2, 1344)] * 2, "measured"),
        ("rk3588-rock5b", 40.7, [(408, 1800), (408, 2400), (408, 2400)], "estimated"),
        ("x86-intel-pstate", 38.0, [(700, 3400)] * 4, "estimated"),
    ],
)
def test_each_board_is_understood(tmp_path, name, temperature_c, ranges_mhz, power_source):
    with open_board(make_board(name, tmp_path / "root")) as board:
        reading = board.sense(0)
        levels = [domain.frequencies_khz for domain in board.spec.domains]
        assert [(khz[0] / 1000, khz[-1] / 1000) for khz in levels] == ranges_mhz
        assert (reading.temperature_c, reading.power_source) == (temperature_c, power_source)
        assert board.problems == ()


def test_levels_are_made_from_the_range_where_there_is_no_table(tmp_path):
    with open_board(make_board("x86-intel-pstate", tmp_path / "root")) as board:
        assert board.spec.domains[0].frequencies_khz == tuple(range(700_000, 3_400_001, 100_000))


def test_a_virtual_machine_has_two_problems_and_works_on(tmp_path):
    (tmp_path / "root").mkdir()
    with open_board(tmp_path / "root") as board:
        assert [tick(board, second).reason for second in range(40)] == [None] * 40
        assert [p.code for p in board.problems] == ["no_cpufreq", "no_temperature_sensor"]
        assert board.sense(40).memory_available_bytes > 0
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("text", ["", "-274000", "-256000", "255000", "N/A", "\xff", "9" * 400])
def test_one_bad_sensor_spoils_no_other(tmp_path, text):
    root = make_board("rk3588-rock5b", tmp_path)
    put(root, CPU_TEMPERATURE, text)
    thermometer = Thermometer(root)
    assert thermometer.read(0, 1) == 40.7
    assert [problem.code for problem in thermometer.problems] == ["bad_sensor"]


def test_a_sensor_that_stays_put_while_the_others_move_is_ignored(tmp_path):
    root = make_board("rk3588-rock5b", tmp_path)
    set_temperature(root, 100)
    thermometer = Thermometer(root)
    for second in range(40):
        for zone in (1, 2, 3):
            put(root, f"sys/class/thermal/thermal_zone{zone}/temp", 40_000 + 500 * second)
        temperature_c = thermometer.read(second, 1)
    assert temperature_c == 59.5
    assert "soc-thermal is frozen" in thermometer.problems[0].message


@pytest.mark.parametrize(("load_ratio", "expected_c"), [(1.0, None), (0.02, 50.0)])
def test_an_only_sensor_is_frozen_once_long_work_has_not_moved_it(pi4, load_ratio, expected_c):
    thermometer = Thermometer(pi4)
    thermometer.read(0, load_ratio)
    set_temperature(pi4, 50)
    assert [thermometer.read(s, load_ratio) for s in range(1, 400)][-1] == expected_c
    set_temperature(pi4, 49.5)
    assert thermometer.read(400, load_ratio) == 49.5


def test_a_neighbour_on_the_chip_stands_in_for_a_failed_sensor(tmp_path):
    root = make_board("jetson-orin-nano", tmp_path)
    put(root, CPU_TEMPERATURE, "")
    assert Thermometer(root).read(0, 0) == 50.1


def test_the_clock_goes_to_its_lowest_until_a_lost_sensor_returns_under_another_number(pi4):
    zone = (pi4 / CPU_TEMPERATURE).parent
    with open_board(pi4) as board:
        tick(board, 0)
        aside = zone.rename(pi4 / "aside")
        assert tick(board, 3).reason == "no_temperature"
        assert codes(board) == {"no_temperature"}
        assert limits_khz(pi4)["policy0"] == (600_000, 600_000)
        aside.rename(zone.with_name("thermal_zone7"))
        for second in range(4, 40):
            tick(board, second)
        assert limits_khz(pi4)["policy0"] == (600_000, 1_500_000)
        assert not codes(board)


@pytest.mark.parametrize(
    ("names", "expected_c"), [(["nvme"], 68.8), (["coretemp/Core 1", "ACPITZ"], 38.0)]
)
def test_the_config_can_name_the_sensors(tmp_path, names, expected_c):
    assert Thermometer(make_board("x86-intel-pstate", tmp_path), names).read(0, 0) == expected_c


def test_a_misspelt_sensor_is_answered_with_those_there_are(pi4):
    with pytest.raises(ConfigError, match=r"no 'cpu-termal'\. It has: cpu-thermal$"):
        Thermometer(pi4, ["cpu-termal"])


def test_load_and_memory_come_from_the_root_where_it_has_them(pi4):
    fields = ["MemTotal", "MemFree", "Buffers", "Cached", "Shmem", "Active", "Inactive"]
    put(pi4, "proc/meminfo", "".join(f"{f}: 900 kB\n" for f in fields) + "MemAvailable: 500 kB\n")
    put(pi4, "proc/stat", "cpu  100 0 100 100 0 0 0 0 0 0\n")
    with open_board(pi4) as board:
        board.sense(0)
        put(pi4, "proc/stat", "cpu  150 0 125 120 5 0 0 0 0 0\n")
        reading = board.sense(1)
        assert reading.load_ratio == pytest.approx(0.75)
        assert reading.memory_available_bytes == 500 * 1024
        put(pi4, "proc/stat", "nonsense")
        assert board.sense(2).load_ratio == reading.load_ratio


def test_a_vanished_policy_is_left_out_of_the_reading(pi4):
    with open_board(pi4) as board:
        shutil.rmtree(pi4 / CPUFREQ)
        assert board.sense(0).limit_khz == {}


def test_a_jetsons_input_rail_is_not_added_to_those_it_feeds(tmp_path):
    root = make_board("jetson-orin-nano", tmp_path)
    assert meters.find_meter(root).read_w() == pytest.approx(5.08)
    put(root, "sys/class/hwmon/hwmon4/in1_label", "VDD_GPU")
    assert meters.find_meter(root).read_w() == pytest.approx(5.08 + 0.8786 + 1.4, abs=1e-3)


def test_an_ina219_measures_a_pi(pi4):
    put(pi4, "sys/class/hwmon/hwmon9/name", "ina219")
    put(pi4, "sys/class/hwmon/hwmon9/power1_input", 4_250_000)
    with open_board(pi4) as board:
        reading = board.sense(0)
    assert (reading.power_w, reading.power_source) == (4.25, "measured")


def test_a_meter_that_is_stuck_does_not_keep_the_guard_from_starting(pi4, monkeypatch):
    monkeypatch.setattr(poller, "FIRST_READ_S", 0.01)
    put(pi4, "sys/class/hwmon/hwmon9/name", "ina219")
    os.mkfifo(stuck := pi4 / "sys/class/hwmon/hwmon9/power1_input")
    with open_board(pi4) as board:
        assert tick(board, 0, limit_c=30).reason == "heat"
        assert board.sense(0).power_source == "estimated"
        stuck.write_text("")


def test_rapl_counts_the_package_alone_and_across_its_wrap(tmp_path):
    root = make_board("x86-intel-pstate", tmp_path)
    meter = meters.find_meter(root, clock=iter([0, 2, 4]).__next__)
    put(root, RAPL, 262_143_328_850 - 30_000_000)
    assert meter.read_w() is None
    put(root, RAPL, 262_143_328_850 - 10_000_000)
    put(root, "sys/class/powercap/intel-rapl:0:0/energy_uj", 118_921_284_256)
    assert meter.read_w() == 10
    put(root, RAPL, 14_000_000)
    assert meter.read_w() == 12


def test_the_estimate_of_power_follows_a_lowered_top_level(tmp_path):
    root = make_board("pi5", tmp_path / "root")
    with open_board(root) as board:
        at_1500_w = board.spec.power.power_w(1500 / 2400, 1)
    with open_board(root, max_frequency_mhz=1500) as board:
        assert board.spec.power.busy_w == pytest.approx(at_1500_w) == pytest.approx(5.3, abs=0.1)
