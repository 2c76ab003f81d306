import pytest

from placerd.pipeline.profiling.findings import Findings
from placerd.pipeline.protocol.engine_setup import EngineSetup

# As version 1 is written. Later releases must still read it.
STORED = """{"version":1,"model_id":"m","race":{"entries":[{"engine":"onnxruntime",
"compute_precision":"exact","parallel_frames":2,"threads":1,"lone_threads":2,"agrees":true,
"fps":50.0,"lone_ms":21.0,"is_faster":false,"note":null}],"was_quiet":true},"checks":[{"span":[0,2],
"setup":{"engine":"openvino","compute_precision":"exact","parallel_frames":1,"threads":1,
"lone_threads":1},"fault":"wrong"}]}""".replace("\n", "")


def test_version_1_is_read_and_written(tmp_path):
    path = tmp_path / "m-1.json"
    path.write_text(STORED)
    found = Findings(path, "m")
    assert found.race.entries[0].fps == 50
    assert found.faults == {((0, 2), EngineSetup(engine="openvino")): "wrong"}
    path.unlink()
    found.save()
    assert path.read_text() == STORED


@pytest.mark.parametrize(
    "text",
    [STORED[:99], STORED.replace('"version":1', '"version":2'), STORED.replace('"m"', '"n"'), "\0"],
    ids=["cut short", "a later version", "another model", "zeros"],
)
def test_a_file_that_does_not_fit_holds_no_findings(tmp_path, text):
    (tmp_path / "m-1.json").write_text(text)
    found = Findings(tmp_path / "m-1.json", "m")
    assert (found.race, found.faults) == (None, {})
