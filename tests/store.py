"""What one version writes, for `stored/`: `python -m tests.store`."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import yolosurgery
from tests import built, material, tiny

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
        yolosurgery.merge("detect.pt", "detect.pt", "both.pt", shared_classes="join"),
        yolosurgery.inspect("new.onnx"),
        yolosurgery.predict("new.onnx", "photo.png", conf=0.001),
        optimization(),
    ]
    texts = {report.kind: json.dumps(report.to_json()) for report in reports} | {
        "sidecar": Path("new.json").read_text()
    }
    return {kind: json.loads(text) for kind, text in texts.items()}


def optimization():
    """Return the report of a search among the exact rewrites, in which a graph's cost is its number of operators."""

    def operators(path):
        return sum(yolosurgery.inspect(path).operators.values())

    Path("photos").mkdir()
    built.crops_of_the_sample_photos(Path("photos"), 32)
    yolosurgery.save(tiny.model(), "slow.pt")
    options = {"max_map_drop": 0.02, "trained_imgsz": 64, "without": "size,shape,int8,levels,training"}
    return yolosurgery.optimize("slow.pt", "fast.onnx", images="photos", cost=operators, **options)


def histories():
    """A checkpoint and its graphs, each with the steps that made it."""
    folder = STORED / f"{yolosurgery.__version__}_history"
    folder.mkdir()
    shutil.copyfile("new.pt", folder / "model.pt")
    for name in ("model.onnx", "model.tflite"):
        yolosurgery.export("new.pt", name, imgsz=64)
        shutil.copyfile(name, folder / name)


def checkpoints():
    """Those for ultralytics, whose form is ours to keep readable."""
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
        histories()
