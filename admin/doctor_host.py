"""What the doctor asks of the operating system and the installed libraries."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from placerd.core.problem import Problem
from placerd.support import sysfs

# Programs that set the CPU's limits, by the name of their service.
RIVALS = {
    "tuned": "TuneD",
    "tlp": "TLP",
    "auto-cpufreq": "auto-cpufreq",
    "cpufreqd": "cpufreqd",
}

_PROBE_TIMEOUT_S = 120
# Some kernels are chosen, and crash, only when they first run.
_PROBES = {
    "onnxruntime": """
import numpy, onnxruntime
from onnx import TensorProto, helper
x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [64, 64]) for name in "xy")
graph = helper.make_graph([helper.make_node("MatMul", ["x", "x"], ["y"])], "probe", [x], [y])
model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
session = onnxruntime.InferenceSession(model.SerializeToString())
session.run(None, {"x": numpy.ones((64, 64), "float32")})
""",
    "openvino": "from placerd.pipeline.engines import openvino; openvino.try_out()",
    "pictures": "from placerd.admin.doctor_decoding import decode_pictures; decode_pictures()",
    "video": "from placerd.admin.doctor_decoding import decode_video; decode_video()",
    "torch": """
import torch
x = torch.ones(64, 64, requires_grad=True)
(x @ x).sum().backward()
""",
}


def rival_problems(root: Path) -> list[Problem]:
    # TLP has no process of its own, so an enabled service counts as much as a running one.
    enabled = {unit.stem for unit in sysfs.find(root / "etc/systemd/system", "*.wants/*.service")}
    active = enabled | _running_programs(root)
    return [
        Problem(
            code="rival_daemon",
            message=f"{title} also sets the CPU's limits, and can undo the thermal guard.",
            fix=f"sudo systemctl disable --now {service}",
        )
        for service, title in RIVALS.items()
        if service in active
    ]


def wifi_problems(root: Path) -> list[Problem]:
    interfaces = [path.parent.name for path in sysfs.find(root / "sys/class/net", "*/wireless")]
    return [
        Problem(
            code="wifi_power_saving",
            message=f"Wi-Fi power saving is on for {interface}, which delays packets.",
            fix=f"sudo iw dev {interface} set power_save off; and to keep it so: "
            "sudo nmcli connection modify NAME 802-11-wireless.powersave 2",
        )
        for interface in interfaces
        if _saves_power(interface)
    ]


def word_size_problems(max_size: int = sys.maxsize) -> list[Problem]:
    """Asks Python and not the kernel, since 32-bit Raspberry Pi OS boots a 64-bit one."""
    if max_size > 2**32:
        return []
    return [
        Problem(
            code="32_bit_os",
            message="This is a 32-bit system, for which ONNX Runtime has no packages.",
            fix="Install a 64-bit one, such as Raspberry Pi OS (64-bit).",
        )
    ]


def library_problems(library: str) -> list[Problem]:
    """Try it in another process, because an illegal instruction cannot be caught."""
    failure = _probe(_PROBES[library])
    if failure is None:
        return []
    return [
        Problem(
            code="library_fails",
            message=f"{library} does not work here: {failure}.",
            fix=f"Try another release: {sys.executable} -m pip install --upgrade {library}",
        )
    ]


def try_decoding() -> tuple[dict[str, bool | None], list[Problem]]:
    """Whether `pictures` and `video` really decode, and if not, why.

    The answer is None for video where PyAV, which is optional, is not installed.
    """
    kinds = ("pictures", "video") if importlib.util.find_spec("av") else ("pictures",)
    failures = {kind: _probe(_PROBES[kind]) for kind in kinds}
    problems = [
        Problem(
            code="library_fails",
            message=f"Decoding {kind} does not work here: {failure}.",
            fix="Install the tested libraries: run install.sh, or give pip `-c constraints.txt`.",
        )
        for kind, failure in failures.items()
        if failure
    ]
    decodes: dict[str, bool | None] = {kind: not failure for kind, failure in failures.items()}
    decodes.setdefault("video", None)
    return decodes, problems


def pipeline_problems() -> list[Problem]:
    """What would keep the installed libraries from turning any frame into a result."""
    return library_problems("onnxruntime") + try_decoding()[1]


def _probe(program: str) -> str | None:
    try:
        done = _run([sys.executable, "-P", "-c", program], _PROBE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"it hangs for over {_PROBE_TIMEOUT_S} s"
    if done.returncode == -signal.SIGILL:
        return "it uses an instruction that this CPU lacks (SIGILL)"
    if done.returncode < 0:
        return f"it crashes ({signal.strsignal(-done.returncode)})"
    if done.returncode:
        return done.stderr.strip().rpartition("\n")[2] or f"it exits with {done.returncode}"
    return None


def _running_programs(root: Path) -> set[str]:
    """Each process's name, and its script's where it is an interpreter."""
    names = set()
    for process in sysfs.find(root / "proc", "[0-9]*") or sysfs.find(Path("/proc"), "[0-9]*"):
        names.add(sysfs.read_text(process / "comm") or "")
        program, *arguments = (sysfs.read_text(process / "cmdline") or "").split("\0")
        if Path(program).name.startswith("python"):
            scripts = [Path(word).name for word in arguments if not word.startswith("-")]
            names.update(scripts[:1])
    return names


def _saves_power(interface: str) -> bool:
    iw = shutil.which("iw", path=os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin")
    if iw is None:
        return False
    try:
        return "Power save: on" in _run([iw, "dev", interface, "get", "power_save"], 5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False


def _run(command: list[str], timeout_s: float) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=timeout_s, check=False
    )
