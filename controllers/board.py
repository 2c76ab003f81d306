"""This board, as the daemon sees it: sense, guard, apply."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from placerd.controllers.clocks.clock import Clock
from placerd.controllers.clocks.cpufreq import CpufreqPolicy, Limits, find_policies
from placerd.controllers.clocks.domains import Domain, domain_problems, find_domains
from placerd.controllers.clocks.limits import SavedLimits, UnreadableLimitsError
from placerd.controllers.clocks.lock import lock_board
from placerd.controllers.guard import Guard
from placerd.controllers.sensors.sensors import Sensors
from placerd.core.board import NO_CAPS, BoardSpec, Caps, ClockRequest, Reading, Verdict
from placerd.core.errors import PlacerdError
from placerd.core.problem import Problem

log = logging.getLogger(__name__)


class Board:
    """Entering takes charge of the clocks, and leaving puts them back as they were found.

    In between, hardware trouble raises nothing and shows in `problems`. One thread calls `sense`,
    `guard` and `apply`; any may read `spec` and `problems`.
    """

    spec: BoardSpec
    """Set on entry, and again when CPUs come online or a cap found at the start is lifted."""

    def __init__(
        self,
        *,
        root: Path,
        runtime_dir: Path,
        temperature_sensors: Sequence[str] | None = None,
        min_frequency_mhz: float | None = None,
        max_frequency_mhz: float | None = None,
        vcgencmd: str | None = None,
        dry_run: bool = False,
    ) -> None:
        self._root = root
        self._saved = SavedLimits(root, runtime_dir)
        self._temperature_sensors = temperature_sensors
        self._range_mhz = (min_frequency_mhz, max_frequency_mhz)
        self._vcgencmd = vcgencmd
        self._dry_run = dry_run
        self._clocks: list[Clock] = []
        self._offline: list[CpufreqPolicy] = []
        self._unrestored: dict[str, Limits] = {}
        self._takes_on_more = not dry_run
        self._throttled = False
        self._standing_problems: list[Problem] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            stack.enter_context(lock_board(self._root))
            left_over = self._load_left_over()
            if not self._dry_run:
                self._unrestored = self._undo(left_over)
            self._offline = [policy for policy in find_policies(self._root) if not policy.limits()]
            domains = find_domains(self._root, left_over, *self._range_mhz)
            self._standing_problems += domain_problems(self._root, domains)
            sensors = Sensors(
                self._root,
                domains,
                temperature_sensors=self._temperature_sensors,
                vcgencmd=self._vcgencmd,
            )
            self._sensors = stack.enter_context(sensors)
            self._take_on(domains)
            if not self._dry_run:
                stack.callback(self._put_back)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def sense(self, now_s: float) -> Reading:
        reading = self._sensors.read(now_s)
        self._throttled = bool(reading.throttled)
        if self._takes_on_more and (names := self._outgrown(reading)):
            self._survey_again(names)
            return self._sensors.read(now_s)
        return reading

    def guard(
        self, now_s: float, reading: Reading, limit_c: float, caps: Caps = NO_CAPS
    ) -> Verdict:
        return self._guard.review(now_s, reading, limit_c, caps)

    def apply(self, now_s: float, request: ClockRequest | None, verdict: Verdict) -> None:
        """Set what `request` asks for, or else the limits as found, as far as `verdict` allows."""
        allowed_khz = verdict.allowed_clocks(self.spec)
        saving = verdict.power_ratio < 1
        for clock in self._clocks:
            guard_khz = allowed_khz[clock.domain.spec.name]
            clock.apply(now_s, request, guard_khz, throttled=self._throttled, saving_power=saving)

    @property
    def problems(self) -> tuple[Problem, ...]:
        of_clocks = [problem for clock in self._clocks for problem in clock.problems]
        changing = self._sensors.problems + of_clocks + self._guard.problems
        return tuple(dict.fromkeys(self._standing_problems + changing))

    def _take_on(self, domains: list[Domain]) -> None:
        """Work with `domains` from now on. Their limits are saved before any can be written."""
        settable = domains
        if not self._dry_run:
            settable = [domain for domain in domains if domain.policy.writable()]
            clocks = [self._clock_for(domain) for domain in settable]
            self._saved.save(self._unrestored | _as_found(clocks))
            self._clocks = clocks
        self._domains = domains
        self._sensors.watch(domains)
        self.spec = replace(self._sensors.spec, domains=tuple(domain.spec for domain in settable))
        self._guard = Guard(self.spec, has_sensor=bool(self._sensors.thermometer.sensors))

    def _clock_for(self, domain: Domain) -> Clock:
        known = (clock for clock in self._clocks if clock.domain is domain)
        return next(known, Clock(domain, as_found=domain.spec.name not in self._unrestored))

    def _outgrown(self, reading: Reading) -> set[str]:
        """The policies that offer more than they did when they were last surveyed."""
        return {policy.name for policy in self._offline if policy.limits()} | {
            clock.domain.spec.name
            for clock in self._clocks
            if clock.was_lifted_to(reading.limit_khz.get(clock.domain.spec.name, 0))
        }

    def _survey_again(self, names: set[str]) -> None:
        found = find_domains(self._root, self._unrestored, *self._range_mhz)
        fresh = {domain.spec.name: domain for domain in found if domain.spec.name in names}
        self._offline = [policy for policy in self._offline if policy.name not in names]
        known = {domain.spec.name: domain for domain in self._domains}
        try:
            self._take_on(list((known | fresh).values()))
        except PlacerdError as error:
            self._takes_on_more = False
            log.warning("the clocks' levels stay as they are until the next start: %s", error)
        else:
            log.info("found more levels for %s", ", ".join(fresh))

    def _load_left_over(self) -> dict[str, Limits]:
        try:
            return self._saved.load()
        except UnreadableLimitsError as error:
            # A board that nobody can reach is better guarded than left alone.
            self._standing_problems.append(
                Problem(
                    code="saved_limits_unreadable",
                    message=f"The last run's limits were not put back: {error}",
                    fix="The present limits count as the original ones until the next boot.",
                )
            )
            return {}

    def _undo(self, left_over: dict[str, Limits]) -> dict[str, Limits]:
        """Put back what a crashed run left, and return what could not be."""
        if not left_over:
            return {}
        log.info("putting back the limits that the last run found")
        return {name: left_over[name] for name in self._saved.put_back(left_over)}

    def _put_back(self) -> None:
        # A tick that outlives the board must find nothing left to write.
        clocks, self._clocks, self._takes_on_more = self._clocks, [], False
        touched = _as_found([clock for clock in clocks if clock.touched])
        for failure in self._saved.put_back(self._unrestored | touched).values():
            log.warning("could not put a limit back (%s); `placerd restore` tries again", failure)


def _as_found(clocks: list[Clock]) -> dict[str, Limits]:
    return {clock.domain.spec.name: clock.domain.found for clock in clocks}
