"""What one version writes, for `stored/`: `python -m tests.store`. It uses only what 0.1.0 had, but for `merge`."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import yolosurgery

STORED = Path(__file__).with_name("stored")


def documents():
    """Each kind of JSON. The current folder has to be a scratch one."""
    shutil.copyfile(STORED / "0.1.0_segment.pt", "old.pt")
    shutil.copyfile(STORED / "0.1.0_fresh_detect.pt", "detect.pt")
    Image.fromarray(np.load(STORED / "0.1.0_segment.npz")["input"][0].transpose(1, 2, 0)).save("photo.png")
    reports = [
        yolosurgery.convert("old.pt", "new.pt", stem="conv7", target="v7.0"),
        yolosurgery.inspect("new.pt"),
        yolosurgery.export("new.pt", "new.onnx", imgsz=64, raw_heads=True),
        yolosurgery.verify("new.pt", "new.onnx", images="photo.png"),
        yolosurgery.bench("old.pt", "new.pt", imgsz=64, rounds=6),
    ]
    if hasattr(yolosurgery, "merge"):
        reports += [
            yolosurgery.merge("detect.pt", "detect.pt", "both.pt", shared_classes="join"),
            yolosurgery.inspect("new.onnx"),
        ]
    texts = {report.kind: json.dumps(report.to_json()) for report in reports} | {
        "sidecar": Path("new.json").read_text()
    }
    return {kind: json.loads(text) for kind, text in texts.items()}


def checkpoints():
    """Those for ultralytics, whose form is ours to keep readable."""
    from tests import material, tiny

    yolosurgery.save(tiny.model(), "plain.pt")
    yolosurgery.convert("plain.pt", "more.pt", add_classes="fox")
    yolosurgery.merge("plain.pt", "more.pt", "merged.pt", target="ultralytics", shared_classes="join")
    for name, source in {"merged": "merged.pt", "segment": "new.pt", "classify": STORED / "0.1.0_classify.pt"}.items():
        yolosurgery.convert(source, path := STORED / f"{yolosurgery.__version__}_{name}.pt", target="ultralytics")
        pixels = (tiny.images(size=(32, 32)) * 255).byte().numpy()
        np.savez_compressed(
            path.with_suffix(".npz"), input=pixels, output=material.our_outputs(path, pixels / np.float32(255))[0]
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        text = json.dumps(documents(), separators=(",", ":"))
        with open(STORED / f"{yolosurgery.__version__}_reports.json", "x") as stream:
            stream.write(re.sub(r'"/[^"]*/', '"', text))  # the sample photos' folder
        checkpoints()
