"""A container made up as a blank Pi 4: FUSE for its cpufreq, a user with sudo, placerd's source."""

import contextlib
import json
import os
import shutil

from tests.service.container import booted
from tests.service.debian import REPOSITORY, SUITE, debian_root, wheelhouse
from tests.support import fuse_sysfs
from tests.support.boards import make_board, put
from tests.support.system import unavailable

POLICY = "/sys/devices/system/cpu/cpufreq/policy0"
# Not the hardware's range, so that restoring cannot pass by resetting.
AS_FOUND_KHZ = (700_000, 1_400_000)

_SET_UP = """
for path in /sys/devices/system/cpu/cpufreq /sys/class/thermal; do
  mount --bind /board$path $path
done
echo "127.0.0.1 localhost $(hostname)" >/etc/hosts
printf '[global]\\nno-index = true\\nfind-links = /wheels\\n' >/etc/pip.conf
useradd --create-home --shell /bin/bash pi
chmod 700 /home/pi
echo 'pi ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/pi
"""


@contextlib.contextmanager
def blank_pi(folder, name, suite=SUITE):
    if os.geteuid() != 0:
        unavailable("needs root, to boot a container")
    image, wheels = debian_root(suite), wheelhouse(suite)
    tree = make_board("pi4b", folder / f"{name}-tree")
    for limit, khz in zip(("min", "max"), AS_FOUND_KHZ, strict=True):
        put(tree, f"{POLICY[1:]}/scaling_{limit}_freq", khz)
    with fuse_sysfs.mounted(tree, folder / f"{name}-sysfs") as sysfs:
        binds = [f"{wheels}:/wheels", f"{sysfs}:/board"]
        with booted(image, folder, name=name, binds=binds) as pi:
            pi.run(_SET_UP)
            yield pi


def copy_source(pi, inside):
    ignored = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info", "*.onnx")
    shutil.copytree(REPOSITORY, pi.path(inside), symlinks=True, ignore=ignored)
    pi.run(f"chown -R pi: '{inside}'")


def limits_khz(pi):
    return tuple(int(pi.path(f"{POLICY}/scaling_{end}_freq").read_text()) for end in ("min", "max"))


def status(pi):
    return json.loads(pi.run("placerd status --json"))


def unit(pi, name, service="placerd"):
    """One of the properties that systemd keeps for a service."""
    return pi.run(f"systemctl show {service} --value --property {name}")
