"""Writes placerd.json, the Grafana dashboard. Run `make dashboard` after changing this file."""

import json
import string
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as models

SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")

# Only placerd_info knows a node's id, so each query borrows the label from it.
NODES = 'group by (job, instance, node) (placerd_info{node=~"$node"})'


def rate(counter: str) -> str:
    return f"rate({counter}[$__rate_interval])"


def mean(total: str, count: str) -> str:
    return f"{rate(total)} / ({rate(count)} > 0)"


def latency(quantile: float) -> str:
    return f"histogram_quantile({quantile}, {rate('placerd_frame_latency_seconds_bucket')}) > 0"


def panel(title: str, unit: str, *queries: tuple[str, str]) -> timeseries.Panel:
    """Each query is an expression, and what its legend says after the node's id."""
    built = timeseries.Panel().title(title).unit(unit).datasource(SOURCE).span(8).height(8)
    for letter, (expression, legend) in zip(string.ascii_uppercase, queries, strict=False):
        built.with_target(
            prometheus.Dataquery()
            .expr(f"({expression}) * on (job, instance) group_left (node) {NODES}")
            .legend_format(f"{{{{node}}}} {legend}".strip())
            .range()
            .ref_id(letter)
        )
    return built.legend(common.VizLegendOptions().show_legend(True))


def frames() -> list[timeseries.Panel]:
    return [
        panel(
            "Frames per second",
            "none",
            (rate("placerd_frames_total"), "{{outcome}}"),
            ("placerd_target_frames_per_second", "target"),
        ),
        panel("Latency", "s", (latency(0.5), "median"), (latency(0.99), "99th percentile")),
        panel(
            "Time with a target missed",
            "percentunit",
            (rate("placerd_target_missed_seconds_total"), ""),
        ),
        panel(
            "Giving good results",
            "bool_yes_no",
            ("placerd_ready", ""),
            ("placerd_source_up", "{{source}}"),
        ),
        panel(
            "Sources' frames per second",
            "none",
            (rate("placerd_source_frames_total"), "{{source}} {{outcome}}"),
        ),
    ]


def each_model() -> list[timeseries.Panel]:
    return [
        panel(
            "Models' frames per second",
            "none",
            (rate("placerd_model_frames_total"), "{{model}} {{outcome}}"),
        ),
        panel(
            "Models' routes",
            "percentunit",
            ("placerd_model_route_share_ratio", "{{model}} {{route}}"),
        ),
        panel(
            "Models in service",
            "bool_yes_no",
            ("placerd_model_up", "{{model}}"),
            ("placerd_model_swap_refused", "{{model}} swap refused"),
        ),
    ]


def boards() -> list[timeseries.Panel]:
    return [
        panel(
            "Temperature",
            "celsius",
            ("placerd_temperature_celsius", ""),
            ("placerd_temperature_limit_celsius", "limit"),
        ),
        panel("Clock", "hertz", ("placerd_cpu_frequency_hertz", "{{domain}} {{kind}}")),
        panel("Power", "watt", (rate("placerd_energy_joules_total"), "{{source}}")),
        panel(
            "Guard and firmware throttling",
            "bool_on_off",
            ("placerd_guard_active", "guard"),
            ("placerd_throttled", "{{reason}}"),
        ),
        panel("Fan", "rotrpm", ("placerd_fan_speed_rpm", "{{fan}}")),
        panel("CPU load", "percentunit", ("placerd_cpu_load_ratio", "")),
        panel("Memory available", "bytes", ("placerd_memory_available_bytes", "")),
    ]


def placement() -> list[timeseries.Panel]:
    stage_time = mean("placerd_stage_compute_seconds_total", "placerd_stage_frames_total")
    return [
        panel("Split: blocks on the head", "none", ("placerd_split_block", "")),
        panel("Routes", "percentunit", ("placerd_route_share_ratio", "{{route}}")),
        panel("Held back by", "bool_yes_no", ("placerd_bottleneck", "{{cause}}")),
        panel("Link", "bps", ("8 * placerd_link_bandwidth_bytes_per_second", "to {{peer}}")),
        panel("Stage time per frame", "s", (stage_time, "")),
        panel("Queues", "none", ("placerd_queue_frames", "{{queue}}")),
    ]


def control() -> list[timeseries.Panel]:
    decision = "placerd_decision_duration_seconds"
    return [
        panel("Agent", "none", ("placerd_agent_reward", "reward"), ("placerd_agent_loss", "loss")),
        panel("Time to decide", "s", (mean(f"{decision}_sum", f"{decision}_count"), "")),
        panel(
            "Events per minute",
            "none",
            (f"60 * {rate('placerd_resplits_total')}", "re-splits"),
            (f"60 * {rate('placerd_guard_interventions_total')}", "guard interventions"),
            (f"60 * {rate('placerd_tick_overruns_total')}", "{{loop}} overruns"),
            (f"60 * {rate('placerd_worker_restarts_total')}", "worker restarts"),
        ),
        panel(
            "Cluster", "none", ("placerd_peers", "peers"), ("placerd_broker_connected", "broker")
        ),
    ]


def dashboard_json() -> str:
    board = (
        dashboard.Dashboard("placerd")
        .uid("placerd")
        .refresh("10s")
        .time("now-30m", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(
            dashboard.QueryVariable("node")
            .label("Node")
            .datasource(SOURCE)
            .query("label_values(placerd_info, node)")
            .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .multi(True)
            .include_all(True)
            .all_value(".+")
            .current(models.VariableOption(text="All", value="$__all"))
        )
    )
    for row in (frames, each_model, boards, placement, control):
        board.with_row(dashboard.Row(row.__name__.replace("_", " ").capitalize()))
        for each in row():
            board.with_panel(each)
    return json.dumps(board.build(), cls=JSONEncoder, indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("placerd.json").write_text(dashboard_json())
