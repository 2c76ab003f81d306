"""The DETR object detector from Hugging Face, as a model and as a task.

    pip install transformers
    placerd export examples/detr.py:model -o detr.onnx

Then, in config.yaml:

    pipeline: {model: detr.onnx}
    source: {uri: pictures/, task: examples/detr.py:detect, labels: config.json}

where config.json is the one from the model's page on Hugging Face.
"""

import numpy as np

MIN_SCORE = 0.9


def model():
    # Imported here, because a node that only runs the task has neither.
    import torch
    from transformers import DetrForObjectDetection

    class Detector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.detr = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")

        def forward(self, pixels):
            found = self.detr(pixel_values=pixels)
            # The last class means "nothing here".
            return {"scores": found.logits.softmax(-1)[..., :-1], "boxes": found.pred_boxes}

    return Detector(), torch.randn(1, 3, 480, 640)


def detect(outputs, picture):
    """DETR gives each box as a centre and a size, in fractions of its input."""
    scores = outputs["scores"][0]
    centres, sizes = np.split(outputs["boxes"][0] * np.tile(picture.input_size, 2), 2, axis=1)
    boxes = picture.to_original(np.hstack([centres - sizes / 2, centres + sizes / 2]))
    return [
        {"label": picture.label(row.argmax()), "score": row.max(), "box": box}
        for row, box in zip(scores, boxes, strict=True)
        if row.max() >= MIN_SCORE
    ]
