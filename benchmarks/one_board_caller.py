"""A plain caller of an engine, as someone without placerd would write it.

It runs for as many seconds as each line of its input says, and prints its frames/s.
"""

import io
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]


def onnxruntime_session(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    return lambda tensor: session.run(None, {name: tensor})


def openvino_session(path, threads):
    sys.modules["openvino.tools.ovc"] = None  # Importing its converter reports to Intel.
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,  # Or every caller would choose the same core.
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda tensor: request.infer([tensor], share_inputs=True, share_outputs=True)


def stretched(file, side):
    """As for a classifier. The JPEG is decoded at the least size that needs no enlarging."""
    picture = Image.open(io.BytesIO(file))
    picture.draft("RGB", (side, side))
    pixels = np.asarray(picture.resize((side, side), Image.Resampling.BILINEAR))
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1)) * (1 / (255 * STD))
    planes -= MEAN / STD
    return planes[None]


def letterboxed(file, side):
    """As for a detector. A 720p JPEG comes out of the decoder at exactly 320 pixels."""
    picture = Image.open(io.BytesIO(file))
    size = (side, round(side * picture.height / picture.width))
    picture.draft("RGB", size)
    pixels = np.asarray(picture.resize(size, Image.Resampling.BILINEAR))
    planes, top = np.full((3, side, side), 114, np.uint8), (side - size[1]) // 2
    planes[:, top : top + size[1]] = pixels.transpose(2, 0, 1)
    return planes[None] * np.float32(1 / 255)


FITS = {"stretch": stretched, "letterbox": letterboxed}


def main(engine, path, threads, fit, side, *pictures):
    open_session = {"onnxruntime": onnxruntime_session, "openvino": openvino_session}[engine]
    run = open_session(path, int(threads))
    prepare = FITS[fit]
    files = [Path(picture).read_bytes() for picture in pictures]
    tensors = [prepare(file, int(side)) for file in files]
    for line in sys.stdin:
        seconds, *kind = line.split()
        started_s, count = time.perf_counter(), 0
        while (elapsed_s := time.perf_counter() - started_s) < float(seconds):
            turn = count % len(files)
            run(prepare(files[turn], int(side)) if kind == ["JPEGs"] else tensors[turn])
            count += 1
        print(count / elapsed_s, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
