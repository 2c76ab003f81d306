"""The limits as found: kept in a file while placerd may change them, and put back afterwards."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec

from placerd.controllers.clocks.cpufreq import CpufreqPolicy, Limits
from placerd.controllers.clocks.lock import lock_board
from placerd.core.errors import PlacerdError
from placerd.support import sysfs
from placerd.support.files import replacing

FORMAT_VERSION = 1

_BOOT_ID = "proc/sys/kernel/random/boot_id"
_READ_BACK_S = 1.0


class UnreadableLimitsError(PlacerdError):
    """The file of saved limits is damaged, or from a later placerd."""


class _LimitsHeader(msgspec.Struct, frozen=True):
    version: int


class _Saved(_LimitsHeader, frozen=True):
    boot_id: str
    root: str
    limits: dict[Annotated[str, msgspec.Meta(pattern=r"\Apolicy\d+\Z")], Limits]


class SavedLimits:
    """`<runtime_dir>/limits.json`. It exists only while the clocks may not be as found."""

    def __init__(self, root: Path, runtime_dir: Path) -> None:
        self.path = runtime_dir / "limits.json"
        self._root = root.resolve()

    def load(self) -> dict[str, Limits]:
        """By policy. Nothing from an earlier boot, because the kernel has started afresh since."""
        saved = self._read()
        if saved is None or saved.boot_id != self._boot_id():
            return {}
        if saved.root != str(self._root):
            raise PlacerdError(
                f"{self.path} holds the limits of hardware.root {saved.root}, not {self._root}. "
                "Give each board its own node.runtime_dir."
            )
        return saved.limits

    def save(self, limits: Mapping[str, Limits]) -> None:
        """Saving no limits removes the file."""
        if not limits:
            self.path.unlink(missing_ok=True)
            return
        saved = _Saved(FORMAT_VERSION, self._boot_id(), str(self._root), dict(limits))
        try:
            # No fsync: a power cut also ends the boot that these limits belong to.
            with replacing(self.path, sync=False) as draft, draft.open("xb") as file:
                file.write(msgspec.json.encode(saved))
        except OSError as error:
            raise PlacerdError(
                f"cannot save the clocks' limits in {self.path.parent}: {error.strerror}. "
                "Set node.runtime_dir to a folder that this user may write to."
            ) from error

    def put_back(self, limits: Mapping[str, Limits]) -> dict[str, str]:
        """Write `limits`, and keep on file only those that failed. Returns why each of them did."""
        failures, written = {}, []
        for name, wanted in limits.items():
            policy = CpufreqPolicy(self._root, name)
            try:
                policy.write(wanted)
                written.append(policy)
            except OSError as error:
                failures[name] = f"{name}: {error.strerror}"
        _await_read_back(written, limits)
        self.save({name: limits[name] for name in failures})
        return failures

    def _read(self) -> _Saved | None:
        try:
            content = self.path.read_bytes()
            if (
                version := msgspec.json.decode(content, type=_LimitsHeader).version
            ) == FORMAT_VERSION:
                return msgspec.json.decode(content, type=_Saved)
            cause = f"it has format {version}, and this placerd reads {FORMAT_VERSION}"
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            cause = str(error)
        raise UnreadableLimitsError(f"cannot read the saved limits in {self.path}: {cause}.")

    def _boot_id(self) -> str:
        return sysfs.read_text(self._root / _BOOT_ID) or sysfs.read_text(Path("/", _BOOT_ID)) or ""


def restore(root: Path, runtime_dir: Path) -> dict[str, Limits]:
    """Undo what a dead daemon left behind, and return the limits that were put back."""
    saved = SavedLimits(root, runtime_dir)
    if not saved.path.exists():
        return {}
    with lock_board(root):
        limits = saved.load()
        if failures := saved.put_back(limits):
            raise PlacerdError(
                f"could not put the limits back ({'; '.join(failures.values())}). They stay in "
                f"{saved.path}: try again as root, with those CPUs online."
            )
    return limits


def _await_read_back(policies: list[CpufreqPolicy], limits: Mapping[str, Limits]) -> None:
    """Newer kernels apply a write late, and whoever starts next must not find the old cap."""
    deadline_s = time.monotonic() + _READ_BACK_S
    for policy in policies:
        while policy.limits() != limits[policy.name] and time.monotonic() < deadline_s:
            time.sleep(0.005)
