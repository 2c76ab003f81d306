"""Which parts of a new config a running daemon can take over."""

from msgspec.structs import replace

from placerd.core.errors import ConfigError
from placerd.daemon.config.config import Config, SourceConfig
from placerd.daemon.config.rules import conflicts

RELOADABLE_KEYS = (
    "node.log_level",
    "hardware.max_power_w",
    "control.period_s",
    "control.policy",
    "control.objective",
    "control.temperature_limit_c",
    "agent.learn",
    "agent.checkpoint",
    "pipeline.model",
    "pipeline.input_shapes",
    "pipeline.target_fps",
    "pipeline.max_fps",
    "pipeline.max_latency_ms",
    "pipeline.transfer_precision",
    "pipeline.keep_input_local",
    *(f"source.{key}" for key in SourceConfig.__struct_fields__),
    "cluster.key_file",
    "cluster.previous_key_file",
    "cluster.peers",
    "cluster.lend",
    "mqtt.commands",
)


def merge_reloadable(running: Config, new: Config) -> Config:
    """Raises ConfigError if the new keys do not go with those that only a restart changes."""
    if not (running.cluster.key_file and new.cluster.key_file):
        # A node can change its key, but joining or leaving a cluster takes a restart.
        new = replace(new, cluster=replace(new.cluster, key_file=running.cluster.key_file))
    for key in RELOADABLE_KEYS:
        section, name = key.split(".")
        value = getattr(getattr(new, section), name)
        running = replace(running, **{section: replace(getattr(running, section), **{name: value})})
    merged = replace(running, models=new.models, sources=new.sources)
    if faults := [f"{key}: {fault}" for key, fault in conflicts(merged)]:
        raise ConfigError(
            "this change needs a restart, because it does not go with the values that the daemon "
            f"started with ({'; '.join(faults)})"
        )
    return merged
