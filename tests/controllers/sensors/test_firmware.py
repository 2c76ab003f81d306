import os

import pytest

from placerd.controllers.sensors import firmware
from tests.support.boards import (
    CPUFREQ,
    codes,
    fake_program,
    make_board,
    open_board,
    put,
    set_temperature,
)
from tests.support.waiting import wait_for

FLAGS = "sys/devices/platform/soc/soc:firmware/get_throttled"
PMIC = """
     3V3_SYS_A current(1)=0.10000000A
    VDD_CORE_A current(7)=2.00000000A
     3V3_SYS_V volt(9)=3.30000000V
    VDD_CORE_V volt(15)=0.87500000V
       EXT5V_V volt(24)=5.10000000V
"""


def vcgencmd(folder, *, flags=0, clock_hz=1_100_000_000):
    script = f"""echo "$1" >> '{folder}/calls'
case $1 in
  get_throttled) echo throttled={flags:#x};;
  measure_clock) echo 'frequency(48)={clock_hz}';;
  pmic_read_adc) echo '{PMIC}';;
esac"""
    return fake_program(folder / "vcgencmd", script)


@pytest.mark.parametrize(
    ("flags", "reasons", "problems"),
    [
        (0x50005, ("under_voltage", "throttled"), {"under_voltage"}),
        (0x60006, ("frequency_capped", "throttled"), set()),
        (0x50000, (), {"under_voltage"}),
    ],
)
def test_under_voltage_is_told_from_heat(pi4, tmp_path, flags, reasons, problems):
    with open_board(pi4, vcgencmd=vcgencmd(tmp_path, flags=flags, clock_hz=600_117_184)) as board:
        reading = board.sense(0)
        assert (reading.throttled, codes(board)) == (reasons, problems)
    assert reading.actual_khz == {"policy0": 600_000}
    assert reading.limit_khz == {"policy0": 1_500_000}


def test_an_old_measurement_does_not_hide_a_clock_that_has_risen_since(pi4, tmp_path):
    with open_board(pi4, vcgencmd=vcgencmd(tmp_path)) as board:
        put(pi4, f"{CPUFREQ}/policy0/scaling_cur_freq", 1_500_000)
        assert board.sense(0).actual_khz == {"policy0": 1_500_000}


def test_ticks_start_no_process(pi4, tmp_path, monkeypatch):
    monkeypatch.setattr(firmware, "POLL_PERIOD_S", 1000)
    with open_board(pi4, vcgencmd=vcgencmd(tmp_path)) as board:
        for second in range(100):
            board.sense(second)
    assert (tmp_path / "calls").read_text().split() == ["get_throttled", "measure_clock"]


def test_a_vcgencmd_that_hangs_is_reported_while_ticks_go_on(pi4, tmp_path, monkeypatch):
    monkeypatch.setattr(firmware, "POLL_PERIOD_S", 0.05)
    program = fake_program(tmp_path / "vcgencmd", f"echo throttled=0x0; exec cat '{tmp_path}/gate'")
    (tmp_path / "gate").touch()
    with open_board(pi4, vcgencmd=program) as board:
        os.mkfifo(tmp_path / "fifo")
        (tmp_path / "fifo").replace(tmp_path / "gate")
        readings = []
        wait_for(lambda: readings.append(board.sense(0)) or codes(board))
        assert "does not answer" in board.problems[0].message
        assert len(readings) > 3
        put(tmp_path, "gate", "")


def test_the_pi_5s_rails_are_paired_by_name(tmp_path):
    root = make_board("pi5", tmp_path / "root")
    with open_board(root, vcgencmd=vcgencmd(tmp_path)) as board:
        reading = board.sense(0)
    assert (reading.power_w, reading.power_source) == (pytest.approx(2.08), "measured")


@pytest.mark.parametrize("script", ["echo 'VCHI initialization failed'; exit 255", None])
def test_sysfs_gives_the_flags_where_vcgencmd_cannot(pi4, tmp_path, script):
    program = fake_program(tmp_path / "vcgencmd", script) if script else "no-such-program"
    put(pi4, FLAGS, "20002\n")
    put(pi4, "sys/class/hwmon/hwmon1/in0_lcrit_alarm", 1)
    with open_board(pi4, vcgencmd=program) as board:
        assert board.sense(0).throttled == ("under_voltage", "frequency_capped")
        assert codes(board) == {"no_vcgencmd", "under_voltage"}


def test_a_3b_plus_at_its_soft_limit_runs_slower_than_sysfs_says(tmp_path):
    with open_board(make_board("pi3b-plus", tmp_path / "root")) as board:
        reading = board.sense(0)
    assert reading.throttled == ("soft_temperature_limit",)
    assert reading.actual_khz == {"policy0": 1_200_000}


def test_a_warm_3b_plus_is_not_held_at_the_clock_that_it_idled_at(tmp_path):
    root, current = (
        make_board("pi3b-plus", tmp_path / "root"),
        f"{CPUFREQ}/policy0/scaling_cur_freq",
    )
    put(root, current, 600_000)
    with open_board(root, vcgencmd=vcgencmd(tmp_path, flags=0x8, clock_hz=600_000_000)) as board:
        put(root, current, 1_400_000)
        assert board.sense(0).actual_khz == {"policy0": 1_200_000}


@pytest.mark.parametrize(("temperature_c", "actual_khz"), [(59, 1_400_000), (61, 1_200_000)])
def test_the_soft_limit_is_known_without_any_flags(tmp_path, temperature_c, actual_khz):
    root = make_board("pi3b-plus", tmp_path / "root")
    (root / FLAGS).unlink()
    set_temperature(root, temperature_c)
    with open_board(root) as board:
        assert board.sense(0).actual_khz == {"policy0": actual_khz}
