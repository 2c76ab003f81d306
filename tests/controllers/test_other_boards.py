"""Boards of the same kinds as those in tests/boards, made up from the drivers' file names."""

import pytest

from placerd.controllers.sensors.temperature import Thermometer
from tests.support.boards import CPUFREQ, codes, limits_khz, open_board, put, tick


def put_policy(root, *, hardware_khz, limits_khz, table_khz=()):
    files = {"related_cpus": "0 1 2 3\n"}
    for kind, (low_khz, high_khz) in (("cpuinfo", hardware_khz), ("scaling", limits_khz)):
        files |= {f"{kind}_min_freq": low_khz, f"{kind}_max_freq": high_khz}
    if table_khz:
        files["scaling_available_frequencies"] = "".join(f"{khz} " for khz in table_khz)
    for name, value in files.items():
        put(root, f"{CPUFREQ}/policy0/{name}", value)


def put_zones(root, zones_c):
    for number, (kind, temperature_c) in enumerate(zones_c.items()):
        put(root, f"sys/class/thermal/thermal_zone{number}/type", kind)
        put(root, f"sys/class/thermal/thermal_zone{number}/temp", temperature_c * 1000)


@pytest.mark.parametrize(
    "zones_c",
    [
        {"AO-therm": 58, "CPU-therm": 50, "GPU-therm": 52, "PMIC-Die": 100, "thermal-fan-est": 51},
        {"bcm2835_thermal": 50},
        {
            "package-thermal": 48,
            "bigcore0-thermal": 50,
            "bigcore2-thermal": -274,
            "npu-thermal": 70,
        },
    ],
    ids=["jetson-nano", "early-pi", "mainline-rk3588"],
)
def test_the_cpus_zone_is_found_by_name(tmp_path, zones_c):
    put_zones(tmp_path, zones_c)
    assert Thermometer(tmp_path).read(0, 0) == 50


@pytest.mark.parametrize("inputs_c", [{"Tctl": 50, "Tccd1": 46}, {"Tctl": 70, "Tdie": 50}])
def test_a_ryzen_is_read_without_its_offset_for_fans(tmp_path, inputs_c):
    put_zones(tmp_path, {"acpitz": 16})
    put(tmp_path, "sys/class/hwmon/hwmon2/name", "k10temp")
    for number, (label, temperature_c) in enumerate(inputs_c.items(), 1):
        put(tmp_path, f"sys/class/hwmon/hwmon2/temp{number}_label", label)
        put(tmp_path, f"sys/class/hwmon/hwmon2/temp{number}_input", temperature_c * 1000)
    assert Thermometer(tmp_path).read(0, 0) == 50


@pytest.mark.parametrize(
    ("table_khz", "found_khz", "levels_khz"),
    [
        ((900_000, 400_000, 900_000, 700_000), (400_000, 900_000), (400_000, 700_000, 900_000)),
        ((700_000, 400_000), (400_000, 933_000), (400_000, 700_000, 933_000)),
        ((), (550_000, 633_000), (400_000, 500_000, 600_000, 633_000)),
    ],
    ids=["unsorted-with-twins", "boost-above-the-table", "no-table-and-a-raised-floor"],
)
def test_odd_levels_are_guarded_and_put_back(tmp_path, table_khz, found_khz, levels_khz):
    root = tmp_path / "root"
    put_zones(root, {"cpu-thermal": 90})
    hardware_khz = (400_000, found_khz[1])
    put_policy(root, hardware_khz=hardware_khz, limits_khz=found_khz, table_khz=table_khz)
    with open_board(root) as board:
        tick(board, 0)
        assert (board.spec.domains[0].frequencies_khz, codes(board)) == (levels_khz, set())
        assert limits_khz(root) == {"policy0": (400_000, 400_000)}
    assert limits_khz(root) == {"policy0": found_khz}


def test_a_jetson_nanos_own_throttling_is_not_made_permanent(tmp_path):
    root = tmp_path / "root"
    put_zones(root, {"CPU-therm": 98})
    put_policy(root, hardware_khz=(102_000, 1_479_000), limits_khz=(102_000, 921_600))
    put(root, "sys/class/thermal/cooling_device3/type", "cpu-balanced")
    put(root, "sys/class/thermal/cooling_device3/cur_state", 20)
    with open_board(root) as board:
        tick(board, 0)
    assert limits_khz(root) == {"policy0": (102_000, 1_479_000)}
