"""A small labels file whose aliases would fill any memory, under a real memory limit."""

import pytest

from tests.support.cgroups import MemoryCgroup
from tests.support.cluster import Cluster
from tests.support.sources import colour_model
from tests.support.system import placerd

pytestmark = pytest.mark.slow


def test_nested_aliases_are_refused_by_the_files_name_and_kill_nothing(tmp_path):
    levels = [f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]" for n in range(10)]
    labels = tmp_path / "nested.yaml"
    labels.write_text("\n".join(["l0: &l0 [cat]", *levels, "names: *l10"]))
    pipeline = {"model": colour_model(tmp_path / "colours.onnx")}
    source = {"uri": tmp_path, "labels": labels}
    with MemoryCgroup(512) as group, Cluster() as cluster:
        node = cluster.node("a", prefix=group.prefix, pipeline=pipeline, source=source)
        node.wait_until(lambda status: "nested.yaml: expected a name" in str(status["problems"]))
        check = placerd("check", "-c", node.config_path)
        assert (check.returncode, group.oom_kills) == (78, 0)
        assert "nested.yaml" in check.stderr
