"""A real fork through `--repo`: python -m benchmarks.forks WEIGHTS REPO ACTIVATION PHOTOS [DATA.yaml]"""

import sys
import tempfile
from pathlib import Path

import yolosurgery


def main(weights, repo, act, photos, data=None):
    report = yolosurgery.inspect(weights, repo=repo)
    own = sum(not layer.stock for layer in report.layers)
    print(f"{own} of {len(report.layers)} layers are its own; {report.cost.multiply_adds:,} multiply-adds")
    with tempfile.TemporaryDirectory() as folder:
        exported = yolosurgery.export(weights, Path(folder, "m.onnx"), images=photos, repo=repo).verification
        print(
            f"export, on {exported.images} photos:",
            {measure.name: f"{measure.worst:.2g}" for measure in exported.outputs},
        )
        options = {"act": act, "recover": photos, "data": data, "imgsz": 320, "steps": 200, "device": "cpu"}
        recovery = yolosurgery.convert(weights, Path(folder, "m.pt"), repo=repo, **options).recovery
    print(f"--act {act}: agreement {recovery.before.score:.0%} → {recovery.after.score:.0%}", recovery.curve)
    print(recovery.accuracy and recovery.accuracy.overall)


if __name__ == "__main__":
    main(*sys.argv[1:])
