import json

import pytest
from click.testing import CliRunner

from placerd.cli.plan import plan
from tests.support.models import tiny_cnn
from tests.support.split_tables import write_table


def run(*arguments):
    return CliRunner().invoke(plan, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "t.csv", models=("net", "$other$"))


@pytest.mark.parametrize(("mbps", "best"), [(900, 2), (2, 4)])
def test_a_tables_splits_are_ranked_for_the_bandwidth(table, mbps, best):
    result = run("--table", table, "--name", "net", "--bandwidth-mbps", mbps, "--json")
    candidates = json.loads(result.stdout)["candidates"]
    assert candidates[0]["split"] == best
    assert [c["fps"] for c in candidates] == sorted((c["fps"] for c in candidates), reverse=True)


def test_a_model_stays_at_home_on_a_hopeless_link(tmp_path):
    tiny_cnn(tmp_path / "tiny.onnx")
    document = json.loads(run(tmp_path / "tiny.onnx", "--bandwidth-mbps", 0.01, "--json").stdout)
    assert sorted(c["split"] for c in document["candidates"]) == [0, 1, 2, 3, 4]
    assert document["candidates"][0]["split"] == 4
    assert document["front"] == [4]


def test_the_front_is_marked_and_plotted(table, tmp_path):
    plot = tmp_path / "front.svg"
    result = run("--table", table, "--name", "$other$", "--bandwidth-mbps", 900, "--plot", plot)
    marked = [line.split()[0] for line in result.stdout.splitlines() if "on the front" in line]
    assert marked == ["2", "3", "4"]
    assert "$other$ at 900 Mbit/s" in plot.read_text()


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--bandwidth-mbps 5", "either a MODEL or --table"),
        ("m.onnx --table t.csv --bandwidth-mbps 5", "either a MODEL or --table"),
        ("m.onnx --bandwidth-mbps nan", "is not from"),
        ("m.onnx --bandwidth-mbps 5 --name net", "--name goes with --table"),
        ("--table t.csv --bandwidth-mbps 5 --peer-speed 2", "--peer-speed goes with a MODEL"),
        ("m.onnx --bandwidth-mbps 5 --plot front.doc", "must end in"),
    ],
)
def test_wrong_usage_gets_advice(arguments, advice):
    result = run(*arguments.split())
    assert result.exit_code == 2
    assert advice in result.stderr
