"""What can be checked without booting a container."""

import subprocess
from pathlib import Path

from placerd.admin.install_files import packaged
from placerd.cli.main import EXIT_BAD_CONFIG
from tests.support.system import require_program

REPOSITORY = Path(__file__).parents[2]
UNIT = packaged("placerd.service")


def analyze(*arguments):
    command = [require_program("systemd-analyze", package="systemd"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_unit_verifies(tmp_path):
    # Verifying looks for the program, which is not installed on this machine.
    (tmp_path / "placerd.service").write_text(UNIT.replace("/usr/local/bin/placerd", "/bin/true"))
    done = analyze("verify", "--recursive-errors=no", tmp_path / "placerd.service")
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_its_exposure_is_at_most_3():
    unit = REPOSITORY / "systemd/placerd.service"
    done = analyze("security", "--offline=true", "--threshold=30", unit)
    assert done.returncode == 0, done.stdout + done.stderr


def test_it_is_not_restarted_after_the_exit_status_of_a_bad_config():
    assert f"\nRestartPreventExitStatus={EXIT_BAD_CONFIG}\n" in UNIT
