"""Which of a board's clocks placerd may set, and to what."""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from placerd.controllers.clocks.cpufreq import CPU_FOLDER, CpufreqPolicy, Limits, find_policies
from placerd.core.board import FrequencyDomain
from placerd.core.problem import Problem


class Domain(Struct, frozen=True, kw_only=True):
    policy: CpufreqPolicy
    spec: FrequencyDomain
    found: Limits


def find_domains(
    root: Path, saved: Mapping[str, Limits], min_mhz: float | None, max_mhz: float | None
) -> list[Domain]:
    """The online policies. Limits saved by an earlier run count for more than what it left."""
    domains = []
    for policy in find_policies(root):
        offered_khz = policy.levels_khz()
        found = saved.get(policy.name) or policy.lasting_limits()
        if not (offered_khz and found):
            continue
        # A ceiling that someone has set, such as a Jetson's power mode, is not lifted.
        levels_khz = [*(khz for khz in offered_khz if khz < found.ceiling_khz), found.ceiling_khz]
        spec = FrequencyDomain(
            name=policy.name,
            frequencies_khz=_narrow(levels_khz, min_mhz, max_mhz),
            cpu_count=max(1, len(policy.cpus())),
        )
        domains.append(Domain(policy=policy, spec=spec, found=found))
    return domains


def domain_problems(root: Path, domains: list[Domain]) -> list[Problem]:
    if not domains:
        return [
            Problem(
                code="no_cpufreq",
                message=f"There is no cpufreq under {root / CPU_FOLDER}, so no clock is set.",
                fix="That is normal in a virtual machine. On a board, check hardware.root.",
            )
        ]
    if all(domain.policy.writable() for domain in domains):
        return []
    return [
        Problem(
            code="no_write_permission",
            message="This user may not write the CPU's limits, so no clock is set.",
            fix="Run placerd as a service (sudo placerd install), or until the next boot: "
            f"sudo chown $USER {root / CPU_FOLDER}/cpufreq/policy*/scaling_m??_freq",
        )
    ]


def _narrow(levels_khz: list[int], min_mhz: float | None, max_mhz: float | None) -> tuple[int, ...]:
    """Where no level is in range, as for the little CPUs of some boards, the nearest safe one."""
    if max_mhz is not None:
        levels_khz = [khz for khz in levels_khz if khz <= round(max_mhz * 1000)] or levels_khz[:1]
    if min_mhz is not None:
        levels_khz = [khz for khz in levels_khz if khz >= round(min_mhz * 1000)] or levels_khz[-1:]
    return tuple(levels_khz)
