import io

import av
import numpy as np

from placerd.pipeline.source.video import video_frames


def test_a_video_whose_title_is_not_utf_8_is_read(tmp_path):
    file = io.BytesIO()
    with av.open(file, "w", format="avi") as container:
        container.metadata["title"] = "cafe noir"
        stream = container.add_stream("mpeg4", rate=25, width=32, height=32)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        container.mux(stream.encode())
    path = tmp_path / "clip.avi"
    path.write_bytes(file.getvalue().replace(b"cafe noir", "café noir".encode("latin-1")))
    assert [frame.load().size for frame in video_frames(str(path), (16, 16))] == [(32, 32)]
