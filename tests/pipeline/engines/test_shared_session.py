import threading
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest

from placerd.pipeline.engines.shared_session import SharedSession
from tests.support import models
from tests.support.models import random_frame


class Held(onnxruntime.InferenceSession):
    """Keeps a caller in `run` until it is let go, so that other frames must take the helpers."""

    def __init__(self, path, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        super().__init__(path, options)
        self.has_caller, self.let_go = threading.Event(), threading.Event()
        self.calls = 0

    def run(self, *arguments):
        self.calls += 1
        if self.calls == 1:
            self.has_caller.set()
            assert self.let_go.wait(60)
        return super().run(*arguments)


@pytest.fixture
def path(tmp_path):
    return models.tiny_cnn(tmp_path / "cnn.onnx")


@pytest.mark.parametrize(("threads", "calls"), [(1, 2), (2, 1)])
def test_a_second_frame_passes_the_first_on_a_helper_if_there_is_one(path, threads, calls):
    session, whole = Held(path, threads), models.whole_model(path)
    shared = SharedSession(session, threads=threads, parallel_frames=2)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(shared.run, ["output"], random_frame(1), None)
        assert session.has_caller.wait(60)
        (second,) = shared.run(["output"], random_frame(2), None)
        session.let_go.set()
    models.assert_same_outputs({"output": first.result()[0]}, whole(random_frame(1)))
    models.assert_same_outputs({"output": second}, whole(random_frame(2)))
    assert session.calls == calls


def test_a_frame_that_fails_on_a_helper_gets_its_own_error(path):
    session = Held(path, 2)
    shared = SharedSession(session, threads=2, parallel_frames=2)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(shared.run, ["output"], random_frame(), None)
        assert session.has_caller.wait(60)
        try:
            with pytest.raises(Exception, match="invalid dimensions"):
                shared.run(["output"], random_frame(size=5), None)
        finally:
            session.let_go.set()
    assert first.result()[0].shape == (1, 10)
