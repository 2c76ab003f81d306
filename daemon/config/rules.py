"""What a config must satisfy beyond each key's type and range."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from placerd.core.errors import ConfigError
from placerd.core.names import BUILT_IN_POLICIES, DEFAULT_NAME, EVERY_NODE, NAME_PATTERN
from placerd.daemon.config.config import Config, PipelineConfig
from placerd.daemon.config.models import models_of
from placerd.daemon.config.secrets import read_http_token, read_key, read_keys, read_mqtt_password
from placerd.daemon.config.sources import source_conflicts
from placerd.daemon.config.values import BadValueError, quote, read_choice, resolve_path
from placerd.support.addresses import is_host, is_loopback, parse_address
from placerd.support.uris import is_address, may_hold_password

TASKS = ("classify", "yolo")

# The size of sun_path, less its closing NUL.
_MAX_SOCKET_PATH_BYTES = 107
_MAX_NAME_LENGTH = 64

Fault = tuple[str, str]
"""A key, and what is wrong with it."""


def refine(key: str, value: object, folder: Path) -> object:
    """Check a value that has the right type, and resolve any path inside it."""
    rule = _RULES.get(key)
    return rule(value, folder) if rule else value


def entry_name_fault(name: str) -> str | None:
    """Why a model or a source cannot have this name, which becomes a level of MQTT topics."""
    if set(name) & set("/+#"):
        return f"{quote(name)} cannot be a name; leave out /, + and #, which MQTT topics reserve"
    if "\N{REPLACEMENT CHARACTER}" in name:
        return "a name is not UTF-8; save the file as UTF-8"
    if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        return (
            f"{quote(name)} cannot be a name; use 1 to {_MAX_NAME_LENGTH} printable characters, "
            "with no space at either end"
        )
    return None


def conflicts(config: Config) -> Iterator[Fault]:
    """Keys that are each right, and wrong together."""
    hardware, mqtt = config.hardware, config.mqtt
    if (hardware.min_frequency_mhz or 0) > (hardware.max_frequency_mhz or float("inf")):
        yield "hardware.min_frequency_mhz", "is above hardware.max_frequency_mhz"
    yield from _model_conflicts(config)
    yield from _engine_conflicts(config)
    yield from source_conflicts(config)
    yield from _serving_conflicts(config)
    if mqtt.password_file and not mqtt.username:
        yield "mqtt.password_file", "needs mqtt.username too"
    if mqtt.ca_file and not mqtt.tls:
        yield "mqtt.ca_file", "has no effect without TLS; set mqtt.tls: true"
    if len(os.fsencode(config.node.control_socket)) > _MAX_SOCKET_PATH_BYTES:
        yield "node.runtime_dir", "is too long a path for a Unix socket; choose a shorter one"
    try:
        _node_id(config.node.id, Path())
    except BadValueError as error:
        yield "node.id", f"defaults to the hostname, and {error}"


def _model_conflicts(config: Config) -> Iterator[Fault]:
    if config.pipeline.model and DEFAULT_NAME in config.models:
        yield "pipeline.model", "is short for models.default.file; keep only one of the two"
    for name, keys in config.models.items():
        if not keys.get("file"):
            yield f"models.{name}", "has no ONNX file; add `file:`"


def _engine_conflicts(config: Config) -> Iterator[Fault]:
    def clashes(pipeline: PipelineConfig) -> bool:
        return pipeline.engine == "openvino" and pipeline.providers != PipelineConfig().providers

    complaint = "`openvino` cannot use ONNX Runtime's providers; set only one of the two"
    if clashes(config.pipeline):
        yield "pipeline.engine", complaint
        return
    for name, model in models_of(config).items():
        if clashes(model.pipeline):
            key = "engine" if "engine" in config.models[name] else "providers"
            yield f"models.{name}.{key}", complaint


def _serving_conflicts(config: Config) -> Iterator[Fault]:
    http, frigate, models = config.http, config.frigate, models_of(config)
    if _is_public(http.listen) and not (http.token_file or http.open):
        fix = "set http.token_file, or let anyone run the models with http.open: true"
        yield "http.listen", f"is not a loopback address; {fix}"
    if _is_public(frigate.listen) and not frigate.open:
        fix = "let anyone who can reach it run the model with frigate.open: true"
        yield "frigate.listen", f"is not a loopback address, and Frigate has no login; {fix}"
    listed = ", ".join(models)
    if frigate.model and models and frigate.model not in models:
        yield "frigate.model", f"{quote(frigate.model)} is not a listed model; use one of {listed}"
    elif frigate.listen and not models:
        yield "frigate.listen", "has no model to serve; set pipeline.model"
    elif frigate.listen and not frigate.model and len(models) > 1 and DEFAULT_NAME not in models:
        yield "frigate.listen", f"has several models to serve; set frigate.model to one of {listed}"


def _is_public(listen: str | None) -> bool:
    return listen is not None and not is_loopback(parse_address(listen).host)


def file_faults(config: Config, *, isolate_models: bool = False) -> Iterator[Fault]:
    """Files that the config names and this process cannot use."""
    model_files = _model_files(config)
    if isolate_models and len(models_of(config)) > 1:
        # The worker refuses each such model alone. But the status would show a password in a path.
        model_files = {k: path for k, path in model_files.items() if may_hold_password(str(path))}
    for key, path in (_node_files(config) | model_files).items():
        if path and not (os.access(path, os.R_OK) and path.is_file()):
            yield key, f"{path} is not a file that this user can read"
    if not config.hardware.root.is_dir():
        yield "hardware.root", f"{config.hardware.root} is not a folder"
    try:
        if read_key(config) is None and config.mqtt.commands == "signed":
            yield "mqtt.commands", "`signed` needs a key; set cluster.key_file"
    except ConfigError as error:
        yield "cluster.key_file", str(error)
    else:
        yield from _previous_key_faults(config)
    try:
        read_mqtt_password(config)
    except ConfigError as error:
        yield "mqtt.password_file", str(error)
    try:
        read_http_token(config)
    except ConfigError as error:
        yield "http.token_file", str(error)


def _previous_key_faults(config: Config) -> Iterator[Fault]:
    try:
        if not read_keys(config) and config.cluster.previous_key_file:
            yield "cluster.previous_key_file", "it needs a new key; set cluster.key_file"
    except ConfigError as error:
        yield "cluster.previous_key_file", str(error)


def _node_files(config: Config) -> dict[str, Path | None]:
    return {
        "control.policy": _plugin_file(config.control.policy),
        "agent.checkpoint": config.agent.checkpoint,
        "mqtt.ca_file": config.mqtt.ca_file,
    }


def _model_files(config: Config) -> dict[str, Path | None]:
    files = {
        "pipeline.model": config.pipeline.model,
        "source.task": _plugin_file(config.source.task or ""),
        "source.labels": config.source.labels,
    }
    for name, keys in config.models.items():
        files[f"models.{name}.file"] = keys.get("file")
        files[f"models.{name}.task"] = _plugin_file(keys.get("task") or "")
        files[f"models.{name}.labels"] = keys.get("labels")
    return files


def _plugin_file(choice: str) -> Path | None:
    return Path(choice.rpartition(":")[0]) if ":" in choice else None


def _name(name: str, _: Path) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise BadValueError(
            f"{quote(name)} cannot be a name; use up to 64 letters, digits, dots, dashes "
            "and underscores, starting with a letter or digit"
        )
    return name


def _node_id(name: str, folder: Path) -> str:
    if name == EVERY_NODE:
        raise BadValueError(f"{name!r} is reserved for commands to every node; choose another id")
    return _name(name, folder)


def _node_ids(names: tuple[str, ...], folder: Path) -> tuple[str, ...]:
    return tuple(_node_id(name, folder) for name in names)


def _address(text: str, _: Path, *, default_port: int | None = None) -> str:
    try:
        parse_address(text, default_port=default_port)
    except ConfigError as error:
        raise BadValueError(f"got {quote(text)}; {error}") from None
    return text


def _broker_host(text: str, _: Path) -> str:
    host = text.removeprefix("[").removesuffix("]")
    if not is_host(host):
        raise BadValueError(
            "takes a host name or IP address alone; the rest goes in mqtt.port, mqtt.tls, "
            "mqtt.username and mqtt.password_file"
        )
    return host


def _frequency(frequency_mhz: float, _: Path) -> float:
    if frequency_mhz < 20:
        unit, meant_mhz = "GHz", frequency_mhz * 1e3
    elif frequency_mhz > 2e7:
        unit, meant_mhz = "Hz", frequency_mhz / 1e6
    elif frequency_mhz > 2e4:
        unit, meant_mhz = "kHz", frequency_mhz / 1e3
    else:
        return frequency_mhz
    raise BadValueError(f"is in MHz, and this looks like {unit}; did you mean {meant_mhz:g}?")


def _choice_or_plugin(choices: tuple[str, ...], plugin: str, text: str, folder: Path) -> str:
    if match := re.fullmatch(r"(.+\.py):(\w+)", text):
        return f"{resolve_path(match[1], folder)}:{match[2]}"
    try:
        return read_choice(text, choices)
    except BadValueError as error:
        raise BadValueError(f"{error} (your own is written {plugin})") from None


def _uri(text: str, folder: Path) -> str:
    """A mistyped address stays as it is: as a path, it would be shown with its password."""
    if "://" in text or (is_address(text) and not os.path.lexists(folder / text)):
        return text
    return str(resolve_path(text, folder))


def _camera_size(text: str, _: Path) -> str:
    match = re.fullmatch(r"([1-9][0-9]{0,4}) *[xX×] *([1-9][0-9]{0,4})", text)
    if not match:
        raise BadValueError(f"{quote(text)} is not a width and a height, such as 1280x720")
    return f"{match[1]}x{match[2]}"


def _program(text: str, folder: Path) -> str:
    return str(resolve_path(text, folder)) if "/" in text else text


_RULES: dict[str, Callable[[Any, Path], object]] = {
    "node.id": _node_id,
    "hardware.min_frequency_mhz": _frequency,
    "hardware.max_frequency_mhz": _frequency,
    "hardware.vcgencmd": _program,
    "control.policy": partial(_choice_or_plugin, BUILT_IN_POLICIES, "file.py:Class"),
    "source.uri": _uri,
    "source.task": partial(_choice_or_plugin, TASKS, "file.py:function"),
    "source.camera_size": _camera_size,
    "cluster.name": _name,
    "cluster.listen": _address,
    "cluster.advertise": partial(_address, default_port=0),
    "cluster.peers": _node_ids,
    "mqtt.host": _broker_host,
    "metrics.listen": _address,
    "http.listen": _address,
    "frigate.listen": _address,
}
