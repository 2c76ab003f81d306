"""`placerd quantize` on pretrained ResNet-18: how much faster it gets, and how often it agrees.

The photographs are scikit-image's samples and those of photographs.txt, whose Debian packages are
downloaded and unpacked, but not installed. Each round divides them anew into some to calibrate on
and others to check with.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from placerd.pipeline.protocol.description import TaskSettings
from placerd.pipeline.quantizing.quantize import quantize
from tests.support import resnet

PACKAGES = Path(__file__).parents[1] / "build" / "photographs"
SAMPLES = (
    *("astronaut.png", "brick.png", "camera.png", "chelsea.png", "clock_motion.png", "coffee.png"),
    *("coins.png", "grass.png", "gravel.png", "hubble_deep_field.jpg", "moon.png", "page.png"),
    *("motorcycle_left.png", "retina.jpg", "rocket.jpg"),
)


def photographs():
    lines = Path(__file__).with_name("photographs.txt").read_text().splitlines()
    listed = [Path(line) for line in lines if not line.startswith("#")]
    PACKAGES.mkdir(parents=True, exist_ok=True)
    for package in {path.parts[0] for path in listed}:
        if not (PACKAGES / package).exists():
            subprocess.run(["apt-get", "download", package], cwd=PACKAGES, check=True)
            archive = max(PACKAGES.glob(f"{package}_*.deb"))
            subprocess.run(["dpkg-deb", "--extract", archive, PACKAGES / package], check=True)
    paths = [PACKAGES / path for path in listed] + [*map(resnet.cat_picture().with_name, SAMPLES)]
    # Another release of Debian may lack some.
    return [path for path in paths if path.exists()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--min-agreement", type=float, help="as for the command")
    options = parser.parse_args()
    reports = []
    with tempfile.TemporaryDirectory() as folder:
        pictures = Path(folder, "pictures")
        pictures.mkdir()
        for number, path in enumerate(photographs()):
            (pictures / f"{number}{path.suffix}").symlink_to(path)
        print(
            "| Calibrated on | Checked on | In float | Speed | Top-1 agreement | Written | Took |"
        )
        print("|---" * 7 + "|")
        for seed in range(options.rounds):
            started_s = time.monotonic()
            report = quantize(
                resnet.pretrained_resnet18(),
                pictures,
                Path(folder, "int8.onnx"),
                settings=TaskSettings(),
                input_shapes={},
                min_agreement_ratio=options.min_agreement,
                seed=seed,
            )
            reports.append(report)
            print(
                f"| {report.calibration_pictures} | {report.check_pictures} "
                f"| {report.float_ratio:.0%} | {report.speed_ratio:.2f}× "
                f"| {report.agreement_ratio:.1%} | {'yes' if report.written else 'no'} "
                f"| {time.monotonic() - started_s:.0f} s |",
                flush=True,
            )
    speed = statistics.median(report.speed_ratio for report in reports)
    agreement = statistics.mean(report.agreement_ratio for report in reports)
    print(f"\nMeasured: {speed:.2f}× the speed (median), and {agreement:.1%} agreement (mean).")


if __name__ == "__main__":
    main()
