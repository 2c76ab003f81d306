"""Keeps one domain's limits where they are wanted, with as few writes as will do."""

import errno
import math

from placerd.controllers.clocks.cpufreq import Limits
from placerd.controllers.clocks.domains import Domain
from placerd.controllers.clocks.floor import Floor
from placerd.core.board import ClockRequest
from placerd.core.problem import Problem
from placerd.support import sysfs

DWELL_S = 0.25
# The kernel may apply a write late, so the limits are not judged until this long after one.
SETTLE_S = 0.5
RETRY_S = 1.0
# Limits that another program has changed are set again after a pause that doubles each time: a
# short one while the guard needs them, a long one otherwise.
URGENT_REPAIR_S = (1.0, 5.0)
REPAIR_S = (30.0, 900.0)
RIVAL_FORGOTTEN_S = 120.0
# Drivers without a table round a limit to steps of their own.
_TOLERANCE = 0.02


class Clock:
    def __init__(self, domain: Domain, *, as_found: bool = True) -> None:
        """Unless `as_found`, the kernel still holds what an earlier run wrote."""
        self.domain = domain
        self.touched = not as_found
        self._wanted = domain.found
        self._written = domain.found if as_found else None
        """None once the kernel may hold something else."""
        self._written_s = self._checked_s = self._rival_seen_s = -math.inf
        self._seen_khz = domain.found.ceiling_khz
        self._repairs = 0
        self._floor = Floor(lambda: sysfs.read_text(domain.policy.folder / "scaling_governor"))
        self._failure = None if as_found else _OFFLINE

    def apply(
        self,
        now_s: float,
        request: ClockRequest | None,
        guard_khz: int,
        *,
        throttled: bool,
        saving_power: bool = False,
    ) -> None:
        self._watch(now_s, guard_khz)
        capped = guard_khz < self.domain.spec.frequencies_khz[-1]
        floor_raised = self._floor.is_raised(
            now_s, request, capped=capped, throttled=throttled, saving_power=saving_power
        )
        wanted = self._limits_for(request, guard_khz, floor_raised=floor_raised)
        if wanted == self._written or (wanted == self._wanted and self._failure is None):
            return
        if request is None and not self.touched and wanted.ceiling_khz > self._seen_khz:
            return  # Someone else's lower cap already does the guard's work.
        guard_insists = guard_khz < self._wanted.ceiling_khz
        if guard_insists or now_s - self._written_s >= (RETRY_S if self._failure else DWELL_S):
            self._write(now_s, wanted)

    def was_lifted_to(self, ceiling_khz: int) -> bool:
        """Whether the ceiling that was found has turned out to be a passing cap."""
        return not self.touched and ceiling_khz > self.domain.found.ceiling_khz

    @property
    def problems(self) -> list[Problem]:
        problems = [self._failure] if self._failure and self._failure is not _OFFLINE else []
        if self._checked_s - self._rival_seen_s < RIVAL_FORGOTTEN_S:
            problems.append(_RIVAL)
        return problems

    def _limits_for(
        self, request: ClockRequest | None, guard_khz: int, *, floor_raised: bool
    ) -> Limits:
        spec = self.domain.spec
        asked_khz = request.clocks.get(spec.name, guard_khz) if request else guard_khz
        ceiling_khz = spec.level_at_most(min(asked_khz, guard_khz))
        if floor_raised:
            return Limits(ceiling_khz, ceiling_khz)
        return Limits(min(self.domain.found.floor_khz, ceiling_khz), ceiling_khz)

    def _write(self, now_s: float, limits: Limits) -> None:
        self.touched = True
        self._wanted, self._written_s = limits, now_s
        try:
            self.domain.policy.write(limits, previous=self._written)
        except OSError as error:
            self._written, self._failure = None, self._explain(error)
        else:
            self._written, self._failure = limits, None

    def _watch(self, now_s: float, guard_khz: int) -> None:
        """Notice limits that are not the ones written, and take them back without a fight."""
        if self._failure or now_s - max(self._written_s, self._checked_s) < SETTLE_S:
            return
        self._checked_s = now_s
        seen = self.domain.policy.limits()
        self._seen_khz = (seen or self.domain.found).ceiling_khz
        if seen is None or self._is_own_doing(seen):
            if now_s - self._rival_seen_s >= RIVAL_FORGOTTEN_S:
                self._repairs = 0
            return
        self._rival_seen_s, self._written = now_s, None
        if self._wanted == self.domain.found:
            return
        guard_is_acting = guard_khz < self.domain.spec.frequencies_khz[-1]
        urgent = guard_is_acting and seen.ceiling_khz > guard_khz
        first_s, longest_s = URGENT_REPAIR_S if urgent else REPAIR_S
        if now_s - self._written_s >= min(longest_s, first_s * 2 ** min(self._repairs, 10)):
            self._repairs += 1
            self._write(now_s, self._wanted)

    def _is_own_doing(self, seen: Limits) -> bool:
        wanted = self._wanted
        if not _close(seen.floor_khz, min(wanted.floor_khz, seen.ceiling_khz)):
            return False
        if _close(seen.ceiling_khz, wanted.ceiling_khz):
            return True
        capped = seen.ceiling_khz < wanted.ceiling_khz
        return capped and self.domain.policy.cooling_cap_khz() is not None

    def _explain(self, error: OSError) -> Problem:
        if error.errno == errno.EBUSY:
            return _OFFLINE
        return Problem(
            code="clock_write_failed",
            message=f"The kernel refuses the limits of {self.domain.spec.name}: {error.strerror}.",
            fix="placerd keeps trying. `placerd doctor` checks the permissions.",
        )


# Not worth reporting: CPUs that are offline make no heat, and get their limits when they return.
_OFFLINE = Problem(code="cpus_offline", message="A frequency domain is offline.")
_RIVAL = Problem(
    code="limits_rewritten",
    message="Something else is changing the CPU's limits.",
    fix="`placerd doctor` names the usual programs; stop the one that is running.",
)


def _close(seen_khz: int, wanted_khz: int) -> bool:
    return abs(seen_khz - wanted_khz) <= _TOLERANCE * wanted_khz
