"""Exports models with Ultralytics, and saves its own predictions for two photographs.

    python ultralytics_exports.py FOLDER NAME...

This runs in the exporter's environment, without placerd. The weights are seeded and untrained.
"""

import json
import os
import shutil
import sys
from pathlib import Path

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
}


def export(name, folder, photographs):
    import numpy as np
    import torch
    from ultralytics import RTDETR, YOLO

    architecture, class_count, arguments = EXPORTS[name]
    kind = RTDETR if architecture.startswith("rtdetr") else YOLO
    torch.manual_seed(0)
    model = kind(f"{architecture}.yaml")
    usual = model.model
    model.model = type(usual)(f"{architecture}.yaml", nc=class_count, verbose=False)
    model.model.args, model.model.task = usual.args, usual.task
    model.model.names = {number: f"thing {number}" for number in range(class_count)}
    make_it_find_things(model.model, photographs, class_count)
    arguments = {"imgsz": SIDE, "conf": MIN_SCORE, "iou": MAX_OVERLAP} | arguments
    path = Path(model.export(format="onnx", **arguments)).replace(folder / f"{name}.onnx")

    predictor = kind(str(path))
    predictions, masks = {}, {}
    for photograph in photographs:
        # Without `rect=False`, a model of open size is given less padding than it was exported for.
        (result,) = predictor.predict(
            photograph, imgsz=arguments["imgsz"], conf=MIN_SCORE, iou=MAX_OVERLAP, rect=False
        )
        predictions[photograph.name] = findings(result)
        if result.masks is not None:
            masks[photograph.name] = result.masks.data.numpy().astype(bool)
    np.savez_compressed(folder / f"{name}.npz", **masks)
    (folder / f"{name}.json").write_text(json.dumps(predictions))


def make_it_find_things(network, photographs, class_count):
    """Untrained, every layer shrinks its input, and all the scores come out near 0.

    So the norms are fitted to the photographs, and the last layers scaled until a few boxes pass.
    """
    import cv2
    import numpy as np
    import torch
    from ultralytics.data.augment import LetterBox

    head = network.model[-1]
    stretched = hasattr(head, "dec_score_head")
    fit = LetterBox(SIDE, scale_fill=stretched)
    pixels = np.stack([fit(image=cv2.imread(str(path)))[..., ::-1] for path in photographs])
    batch = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255

    def fit_norm(norm, inputs):
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.copy_(inputs[0].var((0, 2, 3)))

    def scale_scores(layer, _, logits):
        layer.weight /= logits.std()
        layer.bias /= logits.std()
        passing = (0.04 if stretched else 0.015) / class_count
        layer.bias += np.log(MIN_SCORE / (1 - MIN_SCORE)) - (logits / logits.std()).quantile(
            1 - passing
        )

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
