"""What can be checked without an accelerator. test_cuda.py has the rest."""

import onnxruntime
import pytest

from placerd.pipeline.engines.providers import CPU, CUDA, usable_providers
from placerd.pipeline.engines.stages import StageSession
from tests.support import models

AZURE = "AzureExecutionProvider"  # The only other one in the CPU build. It takes no usual layer.


@pytest.fixture(autouse=True)
def _forget_earlier_tries():
    usable_providers.cache_clear()
    yield
    usable_providers.cache_clear()


@pytest.fixture
def _cuda_is_listed(monkeypatch):
    """As in a GPU build that lacks its libraries: CUDA is listed, but sessions come without it."""
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])


def test_a_provider_that_works_is_kept_in_its_place(caplog):
    assert usable_providers((AZURE, CPU)) == (AZURE, CPU)
    assert not caplog.text


@pytest.mark.usefixtures("_cuda_is_listed")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_does_not_load_is_reported_and_dropped(caplog):
    assert usable_providers((CUDA, CPU)) == (CPU,)
    assert f"cannot use {CUDA}, so using {CPU}: ONNX Runtime could not load it" in caplog.text


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("no\nlibcudnn.so", "no libcudnn.so"),
        (
            "[with ERRTYPE = cudaError; bool THRW = true] CUDA failure 100: no device ; GPU=-1",
            "CUDA failure 100: no device",
        ),
    ],
)
def test_a_provider_that_cannot_run_is_dropped_with_the_cause(monkeypatch, caplog, error, cause):
    def run(*_):
        raise RuntimeError(error)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run)
    assert usable_providers((AZURE,)) == (CPU,)
    assert f"so using {CPU}: {cause}." in caplog.text


@pytest.mark.usefixtures("_cuda_is_listed")
def test_cuda_gets_its_libraries_first_and_computes_in_full_float32(monkeypatch, tmp_path, capsys):
    graph = models.open_graph(models.tiny_cnn(tmp_path / "cnn.onnx"))
    calls = []

    class Session(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **keywords):
            calls.append(dict(providers)[CUDA])
            super().__init__(model, options, [CPU], **keywords)

        def get_providers(self):
            return [CUDA, CPU]

    def preload_dlls():
        calls.append("preload")
        print("Failed to load libcufft.so")

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload_dlls)
    StageSession(graph, (0, 4), providers=(CUDA, CPU))
    assert calls == ["preload", {"use_tf32": "0"}, {"use_tf32": "0"}]
    assert capsys.readouterr() == ("", "Failed to load libcufft.so\n")
