"""The doctor's report as plain lines, fit to paste into a bug report."""

from collections.abc import Iterator

from placerd.admin.doctor import DoctorReport, DomainReport, SensorReport


def report_lines(report: DoctorReport) -> Iterator[str]:
    for label, text in _findings(report):
        yield f"{label:<13}{text}"
    yield ""
    if not report.problems:
        yield "No problems found."
    for problem in report.problems:
        yield f"Problem: {problem.message}"
        if problem.fix:
            yield f"    Fix: {problem.fix}"


def _findings(report: DoctorReport) -> Iterator[tuple[str, str]]:
    yield "Board", report.board
    yield "Daemon", "running" if report.daemon_running else "not running"
    yield "Temperature", _celsius(report.temperature_c)
    for sensor in report.sensors:
        yield "", _sensor(sensor)
    for domain in report.frequency_domains:
        yield domain.name, _domain(domain)
    yield "Throttled", ", ".join(report.throttled) or "no"
    yield "Power", f"{report.power_w:.1f} W ({report.power_source})"


def _sensor(sensor: SensorReport) -> str:
    return f"  {sensor.name}: {_celsius(sensor.temperature_c)}{' (used)' if sensor.used else ''}"


def _domain(domain: DomainReport) -> str:
    levels = domain.frequencies_mhz
    parts = [
        f"{domain.cpu_count} CPU{'s' if domain.cpu_count > 1 else ''}",
        f"{len(levels)} levels from {levels[0]:g} to {levels[-1]:g} MHz",
        f"now {domain.actual_mhz:.0f} MHz" if domain.actual_mhz else "offline",
    ]
    return ", ".join(parts if domain.writable else [*parts, "read-only"])


def _celsius(temperature_c: float | None) -> str:
    return "unknown" if temperature_c is None else f"{temperature_c:.1f} °C"
