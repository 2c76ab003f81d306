"""A user's program, written for release 0.1.0: python user_program.py SOCKET INPUTS PICTURE OUT."""

import sys
from pathlib import Path

import numpy as np

from placerd.pipeline import Client, FrameError

socket_path, inputs_path, picture_path, output_path = sys.argv[1:]
frames = [{"input": array} for array in np.load(inputs_path)]

with Client(socket_path, timeout_s=120) as client:
    try:
        client.infer({"no such input": frames[0]["input"]})
    except FrameError as error:
        print(error)
    np.savez(
        output_path,
        single=client.infer(frames[0])["output"],
        streamed=[outputs["output"] for outputs in client.stream(frames)],
        picture=client.infer(Path(picture_path).read_bytes())["output"],
    )
