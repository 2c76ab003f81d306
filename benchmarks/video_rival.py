"""Ultralytics' own loop over a video, for `benchmarks.video`. It runs in the exporter's venv.

It prints its findings in the first frame. Then, for each line of input that holds the seconds to
warm up and to measure, it prints its frames/s and its objects a frame.
"""

import json
import os
import sys
import tempfile
import time


def one_round(model, video, warm_up_s, seconds):
    results = model.predict(video, stream=True, verbose=False)
    next(results)
    start_s, done_s, objects = time.perf_counter() + warm_up_s, [], 0
    for result in results:
        if (now_s := time.perf_counter()) > start_s + seconds:
            break
        if now_s > start_s:
            done_s.append(now_s)
            objects += len(result.boxes)
    results.close()
    return (len(done_s) - 1) / (done_s[-1] - done_s[0]), objects / len(done_s)


def main(model_path, video):
    # Ultralytics logs to standard output.
    answers, sys.stdout = sys.stdout, sys.stderr
    from ultralytics import YOLO

    model = YOLO(model_path)
    results = model.predict(video, stream=True, verbose=False)
    print(json.dumps(next(results).boxes.data.tolist()), file=answers, flush=True)
    results.close()
    for line in sys.stdin:
        figures = one_round(model, video, *map(float, line.split()))
        print(json.dumps(figures), file=answers, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=folder)
        main(*sys.argv[1:])
