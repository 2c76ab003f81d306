import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime

from placerd.demo.resnet import build_resnet18
from tests.support import resnet
from tests.support.system import free_port


def test_the_pretrained_model_knows_a_cat_from_a_coffee():
    cat = resnet.whole_model_logits(resnet.picture_inputs(resnet.cat_picture()))
    coffee = resnet.whole_model_logits(resnet.picture_inputs(resnet.coffee_picture()))
    assert (cat.argmax(), coffee.argmax()) == (resnet.CAT_CLASS, resnet.COFFEE_CLASS)


def test_seeded_weights_repeat_and_tell_pictures_apart(tmp_path):
    first = build_resnet18(tmp_path / "first.onnx", pretrained=False)
    second = build_resnet18(tmp_path / "second.onnx", pretrained=False)
    assert first.read_bytes() == second.read_bytes()
    onnx.checker.check_model(first)

    session = onnxruntime.InferenceSession(first)
    [cat] = session.run(None, resnet.picture_inputs(resnet.cat_picture()))
    [coffee] = session.run(None, resnet.picture_inputs(resnet.coffee_picture()))
    assert np.abs(cat - coffee).max() > 0.05 * np.abs(cat).max()


def test_an_unreachable_hub_is_named_as_the_cause(tmp_path):
    offline = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    script = "from placerd.demo.resnet import fetch_weights; fetch_weights()"
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | offline, capture_output=True, text=True
    )
    assert "WeightsUnavailableError: cannot download timm/resnet18.a1_in1k" in done.stderr
    assert "Retrying" not in done.stderr
