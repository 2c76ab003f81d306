import json

import pytest

from placerd.controllers.clocks import lock
from placerd.controllers.clocks.limits import restore
from placerd.core.board import ClockRequest
from placerd.core.errors import ConfigError, PlacerdError
from tests.support.boards import CPUFREQ, codes, limits_khz, make_board, open_board, put, tick

BOOT_ID = "proc/sys/kernel/random/boot_id"
FOUND = {"policy0": (600_000, 1_500_000)}
CAPPED = {"policy0": (800_000, 800_000)}
CAP = ClockRequest(clocks={"policy0": 800_000}, busy=True)


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "run/limits.json"


def crash(root, saved):
    """Leave what a daemon leaves when it is killed with a cap in force."""
    with open_board(root) as board:
        tick(board, 0, CAP)
        content = saved.read_bytes()
    saved.write_bytes(content)
    for end in ("min", "max"):
        put(root, f"{CPUFREQ}/policy0/scaling_{end}_freq", 800_000)


def test_an_exception_puts_the_limits_back(pi4, saved):
    def fail():
        with open_board(pi4) as board:
            tick(board, 0, CAP)
            assert limits_khz(pi4) == CAPPED
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert (limits_khz(pi4), saved.exists()) == (FOUND, False)


def test_a_tick_after_the_end_writes_nothing(pi4):
    with open_board(pi4) as board:
        pass
    tick(board, 0, CAP)
    assert limits_khz(pi4) == FOUND


def test_restore_undoes_a_crash_once(pi4, saved):
    crash(pi4, saved)
    assert list(restore(pi4, saved.parent)) == ["policy0"]
    assert limits_khz(pi4) == FOUND
    assert restore(pi4, saved.parent) == {}


def test_a_crash_loop_never_makes_its_cap_the_original(pi4, saved):
    for _ in range(3):
        crash(pi4, saved)
    with open_board(pi4) as board:
        assert limits_khz(pi4) == FOUND
        assert board.spec.domains[0].frequencies_khz[-1] == 1_500_000


def test_a_dry_run_leaves_a_crash_for_restore_to_undo(pi4, saved):
    crash(pi4, saved)
    with open_board(pi4, dry_run=True):
        pass
    assert (limits_khz(pi4), saved.exists()) == (CAPPED, True)


def test_limits_from_an_earlier_boot_are_dropped(pi4, saved):
    put(pi4, BOOT_ID, "first")
    crash(pi4, saved)
    put(pi4, BOOT_ID, "second")
    assert restore(pi4, saved.parent) == {}
    assert (limits_khz(pi4), saved.exists()) == (CAPPED, False)


def test_limits_of_another_board_are_neither_applied_nor_lost(pi4, saved, tmp_path):
    crash(pi4, saved)
    with pytest.raises(PlacerdError, match=r"its own node\.runtime_dir"):
        open_board(make_board("pi5", tmp_path / "other")).__enter__()
    assert restore(pi4, saved.parent)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:30], "truncated"),
        (lambda text: json.dumps({"version": 2}), "format 2"),
        (lambda text: text.replace("policy0", "../policy0"), "regex"),
    ],
)
def test_unreadable_limits_fail_a_restore_but_not_a_start(pi4, saved, damage, cause):
    crash(pi4, saved)
    saved.write_text(damage(saved.read_text()))
    with pytest.raises(PlacerdError, match=cause):
        restore(pi4, saved.parent)
    with open_board(pi4) as board:
        assert codes(board) == {"saved_limits_unreadable"}


def test_no_clock_is_touched_unless_the_limits_can_be_saved(pi4, tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(PlacerdError, match=r"Set node\.runtime_dir"):
        open_board(pi4).__enter__()
    assert not lock.is_locked(pi4)


def test_a_second_daemon_is_refused_whatever_its_runtime_folder_and_path(pi4, tmp_path):
    (tmp_path / "alias").symlink_to(pi4)
    with open_board(pi4), pytest.raises(lock.BoardBusyError, match="already running"):
        open_board(tmp_path / "alias", runtime_dir=tmp_path / "elsewhere").__enter__()


def test_restore_leaves_a_live_daemons_limits_alone(pi4, saved):
    with open_board(pi4) as board:
        tick(board, 0, CAP)
        with pytest.raises(lock.BoardBusyError):
            restore(pi4, saved.parent)
        assert (limits_khz(pi4), saved.exists()) == (CAPPED, True)


def test_a_missing_root_is_a_mistake_in_the_config(tmp_path):
    with pytest.raises(ConfigError, match=r"hardware\.root"):
        open_board(tmp_path / "nowhere").__enter__()
