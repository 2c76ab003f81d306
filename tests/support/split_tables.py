"""A made-up table in ParetoPipe's columns, from a runtime whose overlap is known."""

HEADER = (
    "bandwidth_mbps,model_name,split_index,system_inference_throughput_imgs_per_s,"
    "part1_inference_time_s,part2_inference_time_s,network_time_s,intermediate_data_size_bytes"
)
# By split: the head's seconds of the model's 1.6, and the bytes that cross.
SPLITS = {1: (0.4, 6_000_000), 2: (0.8, 3_000_000), 3: (1.1, 900_000), 4: (1.5, 300_000)}


def true_fps(split, mbps, serial_ratio=1.0):
    head_s, size = SPLITS[split]
    shorter_s, longer_s = sorted((max(head_s, 1.6 - head_s), size * 8 / mbps / 1e6))
    return 8 / (longer_s + serial_ratio * shorter_s)


def write_table(path, *, bandwidths=(900,), models=("net",), serial_ratio=1.0):
    rows = [
        f"{mbps},{model},{split},{true_fps(split, mbps, serial_ratio):.5f},"
        f"{head_s},{1.6 - head_s:.1f},{size * 8 / mbps / 1e6:.5f},{size}"
        for model in models
        for mbps in bandwidths
        for split, (head_s, size) in SPLITS.items()
    ]
    path.write_text("\n".join((HEADER, *rows)) + "\n")
    return path
