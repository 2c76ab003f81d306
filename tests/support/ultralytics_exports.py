"""Exports models with Ultralytics, and saves its own predictions for two photographs.

Tests and benchmarks call `exported(name)`. That runs this file as a script in the exporter's
environment, which need not have placerd. The weights are seeded and untrained.
"""

import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

SCRIPT = Path(__file__).resolve()
FOLDER = SCRIPT.parents[2] / f"build/test-models/ultralytics-{zlib.crc32(SCRIPT.read_bytes()):08x}"
SIDE = 320
MIN_SCORE, MAX_OVERLAP = 0.25, 0.45
# Architecture, number of classes, and arguments of the export. `nms=False` asks for end-to-end.
EXPORTS = {
    "v5u": ("yolov5n", 3, {}),
    "v8-wide": ("yolov8n", 80, {"imgsz": [192, SIDE]}),
    "v9": ("yolov9t", 1, {}),
    "v10": ("yolov10n", 3, {"nms": False}),
    "11": ("yolo11n", 2, {}),
    "11-nms": ("yolo11n", 3, {"nms": True}),
    "11-dynamic": ("yolo11n", 3, {"dynamic": True}),
    "12": ("yolo12n", 3, {}),
    "26": ("yolo26n", 3, {}),
    "26-end-to-end": ("yolo26n", 3, {"nms": False, "max_det": 1000}),
    "11-seg": ("yolo11n-seg", 3, {}),
    "11-seg-nms": ("yolo11n-seg", 3, {"nms": True}),
    "26-seg-end-to-end": ("yolo26n-seg", 3, {"nms": False}),
    "11-pose": ("yolo11n-pose", 1, {}),
    "11-pose-nms": ("yolo11n-pose", 1, {"nms": True}),
    "26-pose-end-to-end": ("yolo26n-pose", 1, {"nms": False}),
    "11-obb": ("yolo11n-obb", 3, {}),
    "11-obb-nms": ("yolo11n-obb", 3, {"nms": True}),
    "26-obb-end-to-end": ("yolo26n-obb", 3, {"nms": False}),
    "11-cls": ("yolo11n-cls", 10, {"imgsz": 224}),
    "rt-detr": ("rtdetr-l", 3, {}),
    # For benchmarks: COCO's classes, and about ten objects in any picture.
    "yolo11n-ten": ("yolo11n", 80, {}),
}


def exported(name):
    """The path of one of `EXPORTS`. It is made once and shared, so do not change the file."""
    if not (FOLDER / f"{name}.json").exists():
        python = os.environ.get("PLACERD_EXPORT_PYTHON", sys.executable)
        subprocess.run([python, "-P", SCRIPT, FOLDER, name], check=True)
    return FOLDER / f"{name}.onnx"


def export(name, folder, photographs):
    import numpy as np
    import torch
    from ultralytics import RTDETR, YOLO
    from ultralytics.utils import ROOT, YAML

    architecture, class_count, arguments = EXPORTS[name]
    kind = RTDETR if architecture.startswith("rtdetr") else YOLO
    torch.manual_seed(0)
    model = kind(f"{architecture}.yaml")
    usual = model.model
    model.model = type(usual)(f"{architecture}.yaml", nc=class_count, verbose=False)
    model.model.args, model.model.task = usual.args, usual.task
    model.model.names = {number: f"thing {number}" for number in range(class_count)}
    batch = as_batch(photographs, stretched=kind is RTDETR)
    if name == "yolo11n-ten":
        model.model.names = YAML.load(ROOT / "cfg/datasets/coco.yaml")["names"]
        make_it_find_ten(model.model, batch)
    else:
        make_it_find_things(model.model, batch, class_count)
    arguments = {"imgsz": SIDE, "conf": MIN_SCORE, "iou": MAX_OVERLAP} | arguments
    path = Path(model.export(format="onnx", **arguments)).replace(folder / f"{name}.onnx")

    predictor = kind(str(path))
    predictions, masks = {}, {}
    for photograph in photographs:
        # Without `rect=False`, a model of open size is given less padding than it was exported for.
        (result,) = predictor.predict(
            photograph, imgsz=arguments["imgsz"], conf=MIN_SCORE, iou=MAX_OVERLAP, rect=False
        )
        predictions[photograph.name] = [
            finding | {"label": result.names[finding["class"]]} for finding in findings(result)
        ]
        if result.masks is not None:
            masks[photograph.name] = result.masks.data.numpy().astype(bool)
    np.savez_compressed(folder / f"{name}.npz", **masks)
    (folder / f"{name}.json").write_text(json.dumps(predictions))


def as_batch(photographs, stretched):
    import cv2
    import numpy as np
    import torch
    from ultralytics.data.augment import LetterBox

    fit = LetterBox(SIDE, scale_fill=stretched)
    pixels = np.stack([fit(image=cv2.imread(str(path)))[..., ::-1] for path in photographs])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


def make_it_find_things(network, batch, class_count):
    """Untrained, every layer shrinks its input, and all the scores come out near 0.

    So the norms are fitted to the pictures, and the last layers scaled until a few boxes pass.
    """
    import numpy as np
    import torch

    head = network.model[-1]
    stretched = hasattr(head, "dec_score_head")

    def fit_norm(norm, inputs):
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.copy_(inputs[0].var((0, 2, 3)))

    def scale_scores(layer, _, logits):
        layer.weight /= logits.std()
        layer.bias /= logits.std()
        passing = (0.04 if stretched else 0.015) / class_count
        weakest = (logits / logits.std()).quantile(1 - passing)
        layer.bias += np.log(MIN_SCORE / (1 - MIN_SCORE)) - weakest

    branches = [*getattr(head, "cv3", ()), *(getattr(head, "one2one_cv3", None) or ())]
    scorers = [branch[-1] for branch in branches] + list(getattr(head, "dec_score_head", ()))
    norms = [layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(fit_norm) for norm in norms]
    hooks += [scorer.register_forward_hook(scale_scores) for scorer in scorers]
    with torch.no_grad():
        for scorer in scorers:
            scorer.bias.zero_()
        network.eval()(batch)
    for hook in hooks:
        hook.remove()


def make_it_find_ten(network, batch):
    """An untrained network finds nothing in a dull picture, and hundreds in a vivid one.

    So the picture is made faint beside the pattern that the layers' padding leaves, and ten classes
    are each fitted to five cells of that pattern. Scores and boxes still vary with the picture.
    """
    import torch

    batch = torch.cat([batch, batch.flip(2), batch.flip(3), 1 - batch, batch / 3, batch.round()])
    head, grid = network.model[-1], SIDE // 16
    scorer, seen = head.cv3[1][-1], []
    wanted = torch.zeros(len(batch), 10, grid, grid)
    for number in range(10):
        row, column = 8 + 3 * (number % 2), 3 + 3 * number // 2
        wanted[:, number, row - 1 : row + 2, column] = 0.5
        wanted[:, number, row, column - 1 : column + 2] = 0.5
        wanted[:, number, row, column] = 0.9
    with torch.no_grad():
        network.model[0].bn.weight.fill_(0.001)
        network.model[0].bn.bias.fill_(1)
    with scorer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        make_it_find_things(network, batch, head.nc)

    fitted = torch.nn.Conv2d(scorer.in_channels, 10, 1)
    optimiser = torch.optim.LBFGS(fitted.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        error = torch.nn.functional.binary_cross_entropy_with_logits(fitted(seen[0]), wanted)
        error.backward()
        return error

    optimiser.step(loss)
    with torch.no_grad():
        for branch in head.cv3:
            branch[-1].weight /= 10
            branch[-1].bias.fill_(-10)
        scorer.weight[:10], scorer.bias[:10] = fitted.weight, fitted.bias
        # Each side lies about four cells from the centre, so that an object's five boxes overlap.
        head.cv2[1][-1].bias.view(4, -1)[:, 4] = 6
        # Random layers magnify rounding, until no two engines would agree on the boxes.
        for branch in head.cv2:
            branch[-1].weight /= 10


def findings(result):
    if result.probs is not None:
        return [{"class": n, "score": float(result.probs.data[n])} for n in result.probs.top5]
    boxes = result.boxes if result.obb is None else result.obb
    columns = {"class": boxes.cls.int(), "score": boxes.conf, "box": boxes.xyxy}
    if result.obb is not None:
        columns["corners"] = boxes.xyxyxyxy
    if result.keypoints is not None:
        columns["keypoints"] = result.keypoints.data
    return [{key: column[i].tolist() for key, column in columns.items()} for i in range(len(boxes))]


def main(folder, *names):
    folder = Path(folder).resolve()
    (folder / "photographs").mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder))
    from ultralytics.utils import ASSETS

    photographs = [Path(shutil.copy(path, folder / "photographs")) for path in ASSETS.glob("*.jpg")]
    for name in names:
        export(name, folder, sorted(photographs))


if __name__ == "__main__":
    main(*sys.argv[1:])
