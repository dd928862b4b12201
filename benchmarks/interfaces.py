"""Every command, from the shell and from Python: `python -m benchmarks.interfaces [n] [x] [COMMAND ...]`.

The small model is `crops_n`. The large one is that model grown with `--cfg` to the widths and the backbone of a
yolov5x, so it detects the same. Each command that reads images gets a few of them, and then ten times as many. A
shell's time is the whole process. Python's is the first call in a process that has imported torch. Prints the table of
docs/benchmarks.md. Needs ../shared.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from benchmarks.speed import SHARED, TOOL, run

SMALL = SHARED / "checkpoints" / "trained" / "crops_n.pt"
IMAGE_SIZE = 192  # keeps the whole table within a quarter of an hour

_CALL = """
import json, sys, time, torch, yolosurgery
name, arguments, options = json.loads(sys.argv[1])
start = time.perf_counter()
getattr(yolosurgery, name)(*arguments, **options)
print(time.perf_counter() - start)
"""


class Case(NamedTuple):
    """A call of a command. The word `photos` stands for a folder of `few` images, or of ten times as many."""

    command: str
    arguments: list
    options: dict
    few: int = 0


SIZED = {"imgsz": IMAGE_SIZE}
CASES = {
    "inspect": Case("inspect", ["old.pt"], {}),
    "convert": Case("convert", ["old.pt", "out/new.pt"], {"stem": "focus"}),
    "merge": Case("merge", ["old.pt", "old.pt", "out/new.pt"], {"shared_classes": "separate"}),
    "export": Case("export", ["old.pt", "out/new.onnx"], SIZED),
    "bench": Case("bench", ["old.pt", "old.onnx"], {**SIZED, "rounds": 6}),
    "verify": Case("verify", ["old.pt", "old.onnx"], {"images": "photos"}, few=8),
    "predict": Case("predict", ["old.onnx", "photos"], {"out": "out/drawn"}, few=8),
    "int8": Case("export", ["old.pt", "out/new.onnx"], {**SIZED, "int8": True, "images": "photos"}, few=24),
    "recover": Case(
        "convert", ["old.pt", "out/new.pt"], {**SIZED, "act": "relu", "recover": "photos", "steps": 0}, few=24
    ),
    "optimize": Case(
        "optimize",
        ["old.pt", "out/new.onnx"],
        {**SIZED, "images": "photos", "max_map_drop": 0.2, "without": "training"},
        few=32,
    ),
}


def prepare(size, folder):
    """Put the model into the folder as old.pt and old.onnx."""
    if size == "n":
        shutil.copyfile(SMALL, folder / "old.pt")
    else:
        run([*TOOL, "convert", SMALL, folder / "n.yaml"])
        config = yaml.safe_load((folder / "n.yaml").read_text())
        for row in config["head"]:
            row[1] = 1  # more bottlenecks without shortcuts would change what it computes
        (folder / "x.yaml").write_text(yaml.safe_dump({**config, "depth_multiple": 1.33, "width_multiple": 1.25}))
        run([*TOOL, "convert", SMALL, folder / "old.pt", "--cfg", folder / "x.yaml"])
    run([*TOOL, "export", folder / "old.pt", folder / "old.onnx", "--imgsz", IMAGE_SIZE])


def empty(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()


def time_both(case, image_count, folder):
    """Return the seconds from the shell, its peak MiB, and the seconds from Python."""
    empty(folder / "photos")
    photos = sorted((SHARED / "crops" / "train" / "images").iterdir())
    for index in range(image_count):
        photo = photos[index * len(photos) // image_count]
        (folder / "photos" / photo.name).symlink_to(photo)

    flags = [f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in case.options.items()]
    empty(folder / "out")
    shell_seconds, peak = run([*TOOL, case.command, *case.arguments, *flags], cwd=folder)
    empty(folder / "out")
    call = json.dumps([case.command, case.arguments, case.options])
    output = subprocess.check_output([sys.executable, "-c", _CALL, call], cwd=folder)
    return shell_seconds, peak, float(output.split()[-1])


def main(words):
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    print("| Command | Model | Images | Shell, seconds | Peak MiB | Python, seconds |\n|---|---|---|---|---|---|")
    for size in [word for word in words if word in ("n", "x")] or ["n", "x"]:
        with tempfile.TemporaryDirectory() as name:
            prepare(size, Path(name))
            for title in [word for word in words if word in CASES] or CASES:
                case = CASES[title]
                for image_count in sorted({case.few, 10 * case.few}):
                    shell, peak, python = time_both(case, image_count, Path(name))
                    row = [title, f"yolov5{size}", image_count or "", f"{shell:.1f}", f"{peak:.0f}", f"{python:.1f}"]
                    print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
