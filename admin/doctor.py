"""What a board offers and what stands in placerd's way. It changes nothing."""

import importlib.util
import time
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from placerd.admin import doctor_host
from placerd.admin.remote import strangers_on_broker
from placerd.controllers.clocks.cpufreq import Limits
from placerd.controllers.clocks.domains import Domain, domain_problems, find_domains
from placerd.controllers.clocks.limits import SavedLimits
from placerd.controllers.clocks.lock import is_locked
from placerd.controllers.sensors import firmware, meters
from placerd.controllers.sensors.sensors import Sensors
from placerd.controllers.sensors.temperature import Thermometer, find_sensors
from placerd.core.board import Fan, Reading, ThrottleReason
from placerd.core.errors import ConfigError, PlacerdError
from placerd.core.problem import Problem
from placerd.daemon.config.config import Config
from placerd.daemon.config.models import models_of
from placerd.daemon.config.secrets import read_key

REPORT_VERSION = 1


class DomainReport(Struct, frozen=True, kw_only=True):
    name: str
    cpu_count: int
    frequencies_mhz: tuple[float, ...]
    """The levels that placerd would use."""
    actual_mhz: float | None
    writable: bool


class SensorReport(Struct, frozen=True, kw_only=True):
    name: str
    temperature_c: float | None
    used: bool


class DoctorReport(Struct, frozen=True, kw_only=True):
    version: int = REPORT_VERSION
    board: str
    daemon_running: bool
    temperature_c: float | None
    sensors: tuple[SensorReport, ...]
    frequency_domains: tuple[DomainReport, ...]
    throttled: tuple[ThrottleReason, ...]
    fans: tuple[Fan, ...]
    power_w: float
    power_source: Literal["measured", "estimated"]
    decodes: dict[str, bool | None]
    """Whether `pictures` and `video` decode. None where the decoder is not installed."""
    problems: tuple[Problem, ...]


def examine(config: Config) -> DoctorReport:
    hardware = config.hardware
    running = is_locked(hardware.root)
    saved, problems = _saved_limits(config, daemon_running=running)
    domains = find_domains(
        hardware.root, saved or {}, hardware.min_frequency_mhz, hardware.max_frequency_mhz
    )
    # A running service has its own permissions, whatever those of the user who is asking.
    if not (running and domains and saved != {}):
        problems += domain_problems(hardware.root, domains)
    with Sensors(
        hardware.root,
        domains,
        temperature_sensors=hardware.temperature_sensors,
        vcgencmd=hardware.vcgencmd,
    ) as sensors:
        reading = _settled_reading(sensors)
    problems += sensors.problems + _soft_limit_problems(sensors, config)
    decodes, decoding_problems = doctor_host.try_decoding()
    problems += _host_problems(config) + decoding_problems + _cluster_problems(config)
    return DoctorReport(
        board=sensors.spec.model,
        daemon_running=running,
        temperature_c=reading.temperature_c,
        sensors=_sensor_reports(config, sensors.thermometer),
        frequency_domains=tuple(_domain_report(domain, reading) for domain in domains),
        throttled=reading.throttled,
        fans=reading.fans,
        power_w=round(reading.power_w, 2),
        power_source=reading.power_source,
        decodes=decodes,
        problems=tuple(problems),
    )


def _settled_reading(sensors: Sensors) -> Reading:
    """Load, and RAPL's power, are differences between two looks. A fan gets time to start."""
    sensors.read(time.monotonic())
    time.sleep(0.3 + (meters.POLL_PERIOD_S if isinstance(sensors.meter, meters.Rapl) else 0))
    reading = sensors.read(time.monotonic())
    while sensors.fans.in_doubt:
        time.sleep(0.3)
        reading = sensors.read(time.monotonic())
    return reading


def _domain_report(domain: Domain, reading: Reading) -> DomainReport:
    actual_khz = reading.actual_khz.get(domain.spec.name)
    return DomainReport(
        name=domain.spec.name,
        cpu_count=domain.spec.cpu_count,
        frequencies_mhz=tuple(khz / 1000 for khz in domain.spec.frequencies_khz),
        actual_mhz=actual_khz / 1000 if actual_khz else None,
        writable=domain.policy.writable(),
    )


def _sensor_reports(config: Config, thermometer: Thermometer) -> tuple[SensorReport, ...]:
    used = {sensor.path for sensor in thermometer.sensors}
    return tuple(
        SensorReport(name=sensor.name, temperature_c=sensor.read(0, 0), used=sensor.path in used)
        for sensor in find_sensors(config.hardware.root)
    )


def _saved_limits(
    config: Config, *, daemon_running: bool
) -> tuple[dict[str, Limits] | None, list[Problem]]:
    """The limits are None where this user may not read them."""
    try:
        saved = SavedLimits(config.hardware.root, config.node.runtime_dir).load()
    except PermissionError:
        return None, []
    except PlacerdError as error:
        return {}, [
            Problem(code="saved_limits_unreadable", message=f"placerd restore would fail: {error}")
        ]
    if daemon_running or not saved:
        return saved, []
    problem = Problem(
        code="limits_not_restored",
        message="The last run did not put the CPU's limits back.",
        fix="placerd restore",
    )
    return saved, [problem]


def _soft_limit_problems(sensors: Sensors, config: Config) -> list[Problem]:
    if not (sensors.firmware and sensors.firmware.has_soft_limit):
        return []
    if config.control.temperature_limit_c <= firmware.SOFT_LIMIT_C:
        return []
    return [
        Problem(
            code="soft_temperature_limit",
            message=f"Unless told otherwise, this Pi's firmware drops to 1200 MHz at "
            f"{firmware.SOFT_LIMIT_C:g} °C, which is under control.temperature_limit_c.",
            fix="That does no harm. For more speed, set temp_soft_limit=70 in config.txt.",
        )
    ]


def _host_problems(config: Config) -> list[Problem]:
    root = config.hardware.root
    problems = doctor_host.rival_problems(root) + doctor_host.wifi_problems(root)
    problems += doctor_host.word_size_problems() or doctor_host.library_problems("onnxruntime")
    pipelines = [config.pipeline, *(model.pipeline for model in models_of(config).values())]
    if importlib.util.find_spec("openvino") or any(p.engine == "openvino" for p in pipelines):
        problems += doctor_host.library_problems("openvino")
    if config.agent.learn:
        problems += doctor_host.library_problems("torch")
    return problems


def _cluster_problems(config: Config) -> list[Problem]:
    if problems := _key_problems(config):
        # The broker can be tried without one.
        config = replace(config, cluster=replace(config.cluster, key_file=None))
    try:
        return [*problems, *strangers_on_broker(config)]
    except ConfigError as error:
        untried = Problem(code="no_broker", message=f"The broker was not tried: {error}.")
        return [*problems, untried]


def _key_problems(config: Config) -> list[Problem]:
    try:
        if read_key(config) or not config.mqtt.host:
            return []
    except ConfigError as error:
        fix = "Mend the file; or, if it is for the service's eyes only, run this with sudo."
        return [Problem(code="no_key", message=f"The cluster key is unusable: {error}.", fix=fix)]
    return [
        Problem(
            code="no_key",
            message="No cluster key is configured, so this node works alone.",
            fix="Copy the same key to every node, and name its file in cluster.key_file.",
        )
    ]


def report_lines(report: DoctorReport) -> Iterator[str]:
    """The report as plain lines, fit to paste into a bug report."""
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
    for fan in report.fans:
        yield fan.name, _fan(fan)
    yield "Power", f"{report.power_w:.1f} W ({report.power_source})"
    yield "Decodes", _decodes(report.decodes)


def _fan(fan: Fan) -> str:
    speed = "stopped" if fan.stopped else "speed unknown" if fan.rpm is None else f"{fan.rpm} rpm"
    return speed if fan.duty_ratio is None else f"{speed}, driven at {fan.duty_ratio:.0%}"


def _decodes(decodes: dict[str, bool | None]) -> str:
    names = {"pictures": "pictures", "video": "H.264 video"}
    text = ", ".join(name for kind, name in names.items() if decodes[kind]) or "nothing"
    return f"{text}; video needs the extra 'video'" if decodes["video"] is None else text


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
