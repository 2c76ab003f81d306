"""A node's models: each entry of `models`, completed from the other sections."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from placerd.core.names import DEFAULT_NAME
from placerd.core.observation import Objective
from placerd.daemon.config.config import Config, PipelineConfig, SourceConfig
from placerd.pipeline.protocol.description import TaskSettings
from placerd.pipeline.protocol.messages import ModelSettings, RunSettings

Value = TypeVar("Value", int, float)

_PIPELINE_KEYS = tuple(key for key in PipelineConfig.__struct_fields__ if key != "model")
_TASK_KEYS = TaskSettings.__struct_fields__

MODEL_KEYS = {
    "file": "pipeline.model",
    "objective": "control.objective",
    **{key: f"pipeline.{key}" for key in _PIPELINE_KEYS},
    **{key: f"source.{key}" for key in _TASK_KEYS},
}
"""Each key that a model takes, and the key that gives its value if it is left out."""


class ModelConfig(Struct, frozen=True, kw_only=True):
    """The config as one model sees it."""

    file: Path
    objective: Objective
    pipeline: PipelineConfig
    source: SourceConfig
    """Only the keys on preparing pictures and reading outputs are the model's own."""

    def for_worker(self, *, reloads: int) -> ModelSettings:
        return ModelSettings(
            **asdict(run_settings(self.pipeline)),
            path=str(self.file),
            input_shapes=self.pipeline.input_shapes,
            task=msgspec.convert(msgspec.to_builtins(self.source, enc_hook=str), TaskSettings),
            reloads=reloads,
        )

    def as_keys(self) -> dict[str, Any]:
        return {
            "file": self.file,
            "objective": self.objective,
            **{key: getattr(self.pipeline, key) for key in _PIPELINE_KEYS},
            **{key: getattr(self.source, key) for key in _TASK_KEYS},
        }


def models_of(config: Config) -> dict[str, ModelConfig]:
    """By name, in the order of the file. `pipeline.model` comes first, as `default`."""
    entries = {DEFAULT_NAME: {"file": config.pipeline.model}} if config.pipeline.model else {}
    return {
        name: _completed(keys, config)
        for name, keys in (entries | config.models).items()
        if keys.get("file")  # A config that was salvaged may lack it.
    }


def run_settings(pipeline: PipelineConfig) -> RunSettings:
    return RunSettings(
        engine=None if pipeline.engine == "auto" else pipeline.engine,
        compute_precision=pipeline.compute_precision,
        threads=_unless_auto(pipeline.threads),
        parallel_frames=_unless_auto(pipeline.parallel_frames),
        providers=pipeline.providers,
        session_cache_bytes=pipeline.session_cache_mb << 20,
        max_run_s=_unless_auto(pipeline.max_run_s),
    )


def _unless_auto(value: Value | Literal["auto"]) -> Value | None:
    return None if isinstance(value, str) else value


def _completed(keys: dict[str, Any], config: Config) -> ModelConfig:
    def among(names: tuple[str, ...]) -> dict[str, Any]:
        return {key: value for key, value in keys.items() if key in names}

    return ModelConfig(
        file=keys["file"],
        objective=keys.get("objective", config.control.objective),
        pipeline=replace(config.pipeline, model=keys["file"], **among(_PIPELINE_KEYS)),
        source=replace(config.source, **among(_TASK_KEYS)),
    )
