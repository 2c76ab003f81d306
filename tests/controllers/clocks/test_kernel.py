"""Against a sysfs that rounds, refuses and delays, in both generations of the kernel."""

import errno
import random

import pytest

from placerd.controllers.clocks.cpufreq import CpufreqPolicy, Limits
from placerd.controllers.clocks.limits import SavedLimits, restore
from placerd.core.board import ClockRequest
from placerd.core.errors import PlacerdError
from tests.support.boards import (
    CPUFREQ,
    codes,
    limits_khz,
    make_board,
    open_board,
    put,
    set_temperature,
    tick,
)
from tests.support.fuse_sysfs import mounted, writes
from tests.support.waiting import wait_for

BIG_COOLING = "sys/class/thermal/cooling_device1/cur_state"
BIG_CPUS = f"{CPUFREQ}/policy4/affected_cpus"


@pytest.fixture
def rock(tmp_path):
    return make_board("rk3588-rock5b", tmp_path / "tree")


def await_big(root, limits):
    wait_for(lambda: CpufreqPolicy(root, "policy4").limits() == Limits(*limits))


def busy_at(frequency_khz):
    return ClockRequest(clocks={"policy4": frequency_khz}, busy=True)


def test_the_fake_is_as_awkward_as_the_kernel(pi4, tmp_path, kernel):
    with mounted(pi4, tmp_path / "mount", kernel=kernel, delay_s=1000) as root:
        floor, ceiling = (root / CPUFREQ / f"policy0/scaling_{end}_freq" for end in ("min", "max"))
        with pytest.raises(OSError, match=f"Errno {errno.EINVAL}"):
            ceiling.write_text("1500000.0")
        floor.write_text("950000")
        ceiling.write_text("1250000")
        expected = (1_000_000, 1_200_000) if kernel == "old" else (600_000, 1_500_000)
        assert limits_khz(root) == {"policy0": expected}
        if kernel == "old":
            with pytest.raises(OSError, match=f"Errno {errno.EINVAL}"):
                ceiling.write_text("700000")


@pytest.mark.parametrize("name", ["pi4b", "jetson-orin-nano", "x86-intel-pstate"])
def test_no_write_is_refused_in_any_sequence_of_plans(tmp_path, mount, name):
    tree, rng = make_board(name, tmp_path / "tree"), random.Random(0)
    with mount(tree) as root:
        found = limits_khz(root)
        with open_board(root) as board:
            for step in range(25):
                clocks = board.spec.clocks_at(rng.random())
                request = ClockRequest(clocks=clocks, busy=step == 24 or rng.random() < 0.7)
                tick(board, 0.3 * step, request)
            wait_for(lambda: limits_khz(root) == {n: (khz, khz) for n, khz in clocks.items()})
        assert limits_khz(root) == found
    assert {fate for *_, fate in writes(tree)} == {"ok"}


def test_a_late_read_back_is_not_taken_for_a_rival(pi4, tmp_path):
    with mounted(pi4, tmp_path / "mount", delay_s=0.3) as root, open_board(root) as board:
        for step in range(10):
            tick(board, 0.01 * step, ClockRequest(clocks={"policy0": 900_000}, busy=False))
        wait_for(lambda: limits_khz(root)["policy0"][1] == 900_000)
        tick(board, 1, ClockRequest(clocks={"policy0": 900_000}, busy=False))
        assert (codes(board), len(writes(pi4))) == (set(), 1)


def test_the_guard_overrides_a_plan_that_holds_the_floor_up(rock, mount):
    with mount(rock) as root, open_board(root) as board:
        tick(board, 0, busy_at(2_400_000))
        await_big(root, (2_400_000, 2_400_000))
        set_temperature(rock, 95)
        tick(board, 1, busy_at(2_400_000))
        await_big(root, (408_000, 408_000))


def test_the_kernels_cooling_is_neither_saved_nor_fought(rock, mount):
    put(rock, BIG_COOLING, 8)
    with mount(rock) as root:
        assert limits_khz(root)["policy4"] == (408_000, 1_416_000)
        with open_board(root) as board:
            tick(board, 0, busy_at(2_016_000))
            await_big(root, (1_416_000, 1_416_000))
            for second in range(1, 5):
                assert tick(board, second, busy_at(2_016_000)).ceiling_ratio == 1
            assert not codes(board)
            tick(board, 5, busy_at(600_000))
        put(rock, BIG_COOLING, 0)
        await_big(root, (408_000, 2_400_000))


def test_an_owners_cap_below_the_kernels_cooling_is_kept(tmp_path, mount):
    tree = make_board("jetson-orin-nano", tmp_path / "tree")
    put(tree, BIG_COOLING, 1)
    with mount(tree) as root:
        assert CpufreqPolicy(root, "policy4").lasting_limits() == Limits(729_600, 1_344_000)


def test_a_floor_hidden_by_cooling_does_not_block_a_write(rock, mount):
    with mount(rock) as root:
        policy = CpufreqPolicy(root, "policy4")
        policy.write(Limits(2_400_000, 2_400_000))
        put(rock, BIG_COOLING, 12)
        policy.write(Limits(408_000, 1_200_000))
        put(rock, BIG_COOLING, 0)
        await_big(root, (408_000, 1_200_000))


def test_offline_cpus_get_their_level_when_they_return(rock, mount):
    with mount(rock) as root, open_board(root) as board:
        put(rock, BIG_CPUS, "\n")
        tick(board, 0, busy_at(600_000))
        assert set(board.sense(0).limit_khz) == {"policy0", "policy6"}
        assert not codes(board)
        put(rock, BIG_CPUS, "4 5\n")
        tick(board, 1, busy_at(600_000))
        await_big(root, (600_000, 600_000))


def test_limits_of_offline_cpus_stay_on_file_until_they_can_be_restored(rock, mount, tmp_path):
    with mount(rock) as root:
        with open_board(root) as board:
            tick(board, 0, busy_at(600_000))
            put(rock, BIG_CPUS, "\n")
        with open_board(root) as board:
            assert [domain.name for domain in board.spec.domains] == ["policy0", "policy6"]
        with pytest.raises(PlacerdError, match="policy4: Device or resource busy"):
            restore(root, tmp_path / "run")
        put(rock, BIG_CPUS, "4 5\n")
        assert list(restore(root, tmp_path / "run")) == ["policy4"]
        assert limits_khz(root)["policy4"] == (408_000, 2_400_000)


@pytest.mark.parametrize("after_a_crash", [False, True])
def test_cpus_that_were_offline_at_the_start_are_guarded_once_online(rock, mount, after_a_crash):
    with mount(rock) as root:
        if after_a_crash:
            with open_board(root) as board:
                tick(board, 0, busy_at(600_000))
                put(rock, BIG_CPUS, "\n")
        put(rock, BIG_CPUS, "\n")
        with open_board(root) as board:
            tick(board, 0)
            put(rock, BIG_CPUS, "4 5\n")
            tick(board, 1)
            assert "policy4" in board.sense(1).limit_khz
            await_big(root, (408_000, 2_400_000))
            set_temperature(rock, 95)
            tick(board, 2)
            await_big(root, (408_000, 408_000))
            assert "policy4" in SavedLimits(root, root.parent / "run").load()
        assert limits_khz(root)["policy4"] == (408_000, 2_400_000)
