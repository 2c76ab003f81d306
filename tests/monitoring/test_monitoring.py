import contextlib
import json
import subprocess
import urllib.parse
from pathlib import Path

import pytest
import yaml

from monitoring.grafana.build import dashboard_json
from tests.support.models import tiny_cnn
from tests.support.scrape import get
from tests.support.system import PLACERD, free_port, require_program
from tests.support.waiting import wait_for

MONITORING = Path(__file__).parents[2] / "monitoring"
DASHBOARD = (MONITORING / "grafana/placerd.json").read_text()

# The demo has no target or source and does not learn, so these valid queries find nothing.
ABSENT_IN_THE_DEMO = ("placerd_target_frames_per_second", "placerd_agent_loss")


def promtool(*arguments, **options):
    command = [require_program("promtool", package="prometheus"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_scrape_config_and_its_rules_are_valid():
    assert "rules found" in promtool("check", "config", MONITORING / "prometheus.yml")


def test_each_alert_fires_when_it_should_and_only_then():
    cases = Path(__file__).with_name("alerts.yml")
    promtool("test", "rules", cases)
    [group] = yaml.safe_load((MONITORING / "placerd-alerts.yml").read_text())["groups"]
    assert all(f"alertname: {rule['alert']}\n" in cases.read_text() for rule in group["rules"])


def test_the_dashboard_is_what_its_builder_makes():
    assert dashboard_json() == DASHBOARD, "run `make dashboard`"


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def watched_demo(tmp_path_factory):
    """The demo's two metrics addresses, and a way to query a Prometheus that scrapes them."""
    folder = tmp_path_factory.mktemp("prometheus")
    program = require_program("prometheus", package="prometheus")
    port = free_port(count=2)
    targets = [f"127.0.0.1:{port}", f"127.0.0.1:{port + 1}"]
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    config["scrape_configs"][0].update(scrape_interval="1s", static_configs=[{"targets": targets}])
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"

    def query(expression, nodes=".+"):
        assert demo.poll() is None, "the demo has ended"
        expression = expression.replace("$__rate_interval", "1m").replace("$node", nodes)
        with contextlib.suppress(OSError):
            code, body = get(
                f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
            )
            assert code in (200, 503), f"{expression}: {body}"
            return json.loads(body)["data"]["result"] if code == 200 else []

    model = tiny_cnn(folder / "net.onnx", size=96)
    # A long story, so that the demo outlasts the tests even on a busy machine.
    options = ("--model", model, "--metrics-port", port, "--seconds", 600, "--json")
    with (
        running(*PLACERD, "demo", *options) as demo,
        running(
            program,
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={address}",
        ),
    ):
        yield targets, query


def panel_queries():
    panels = json.loads(DASHBOARD)["panels"]
    return [target for panel in panels for target in panel.get("targets", ())]


def test_every_panel_finds_its_data_in_the_demo(watched_demo):
    _, query = watched_demo
    for target in panel_queries():
        expression = target["expr"]
        if any(name in expression for name in ABSENT_IN_THE_DEMO):
            assert query(expression) == []
            continue
        found = wait_for(lambda expression=expression: query(expression), what=expression)
        legend_labels = {part.split("}}")[0] for part in target["legendFormat"].split("{{")[1:]}
        for series in found:
            assert legend_labels <= set(series["metric"]), expression
            assert series["value"][1] != "NaN", expression


def test_the_node_variable_narrows_a_panel(watched_demo):
    _, query = watched_demo
    expression = next(t["expr"] for t in panel_queries() if "temperature_celsius" in t["expr"])
    both = wait_for(lambda: len(found := query(expression) or []) == 2 and found)
    node = both[0]["metric"]["node"]
    assert [series["metric"]["node"] for series in query(expression, nodes=node)] == [node]


def test_the_demos_own_metrics_pass_promtool(watched_demo):
    targets, query = watched_demo
    wait_for(lambda: query("sum(up) == 2"))
    for target in targets:
        promtool("check", "metrics", input=get(f"http://{target}/metrics")[1])
