"""Whole processes, side by side: `python -m benchmarks.speed [small] [large] [verify] [export] [peaks] [memory]`.

Needs ../shared, and YOLOSURGERY_RELEASES for the comparisons with stock YOLOv5. Linux only.
"""

import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHARED = Path(__file__).parents[2] / "shared"
YOLOV5S = SHARED / "checkpoints" / "trained" / "focus_c3_coco_yolov5s.pt"
YOLOV5N = YOLOV5S.with_name("v61_coco_yolov5n.pt")
FLOOR = [sys.executable, "-c", "import torch"]
TOOL = [sys.executable, "-m", "yolosurgery"]

# What users do without us, in a YOLOv5 checkout. It checks nothing.
REMAP = """
import sys, torch
from models.common import Conv
checkpoint = torch.load(sys.argv[1], map_location="cpu", weights_only=False)
layers = checkpoint["model"].model
focus, stem = layers[0], Conv(3, layers[0].conv.conv.out_channels, 6, 2, 2).half()
for group, (dy, dx) in enumerate([(0, 0), (1, 0), (0, 1), (1, 1)]):
    stem.conv.weight.data[..., dy::2, dx::2] = focus.conv.conv.weight.data[:, 3 * group : 3 * group + 3]
stem.bn, stem.i, stem.f, layers[0] = focus.conv.bn, 0, -1, stem
torch.save(checkpoint, sys.argv[2])
"""
# The two forward passes for each image that `verify` needs, and nothing else. It pads labelled images to a square.
FORWARD = """
import sys, torch, yolosurgery
from pathlib import Path
from yolosurgery.cli.runtime import keep_freed_memory
from yolosurgery.model.copies import fused_eval_copy
keep_freed_memory()
models = [fused_eval_copy(yolosurgery.load(path).model).to(memory_format=torch.channels_last) for path in sys.argv[2:]]
for path in Path(sys.argv[1]).rglob("*.jpg"):
    images = torch.rand(1, 3, 640, 640).to(memory_format=torch.channels_last)
    with torch.no_grad():
        for model in models:
            model(images)
"""
MAKE_WIDE = """
import sys, yaml, yolosurgery
from yolosurgery.yamls.build import build
from yolosurgery.commands.demo import model_yamls, seed_weights
config = yaml.safe_load((model_yamls() / "yolov5n_conv.yaml").read_text())
yolosurgery.save(seed_weights(build({**config, "nc": 1000})).root.half(), sys.argv[1])
open(sys.argv[2], "w").write(yaml.safe_dump({**config, "depth_multiple": 1.33, "width_multiple": 1.25}))
"""
# In a process of its own, because a child's peak memory starts from its parent's.
MAKE_MIDRUN = """
import sys, yaml, yolosurgery
from yolosurgery.model.network import Network
from yolosurgery.yamls.build import build
from yolosurgery.checkpoint.saved_optimizer import PARAM_GROUP_LAYOUTS, group_parameters
from yolosurgery.commands.demo import model_yamls, seed_weights
config = yaml.safe_load((model_yamls() / "yolov5n_focus.yaml").read_text())
config.update(depth_multiple=float(sys.argv[2]), width_multiple=float(sys.argv[3]))
model, ema = (seed_weights(build(config), seed).root.half() for seed in (0, 1))
groups = group_parameters(Network(model), PARAM_GROUP_LAYOUTS["bias first"])
numbers = {parameter: n for n, parameter in enumerate(p for group in groups for p in group)}
state = {n: {"momentum_buffer": parameter.detach().float()} for parameter, n in numbers.items()}
optimizer = {"state": state, "param_groups": [{"params": [numbers[p] for p in group]} for group in groups]}
yolosurgery.save({"epoch": 1, "model": model, "ema": ema, "optimizer": optimizer}, sys.argv[1])
"""


def run(command, cwd=None):
    """Seconds, and peak resident MiB."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def compare(commands, rounds, cwd=None, warms_up=True):
    """Interleaved, after one round to warm the caches. Ratios and extra memory are against the first command."""
    results = [[run(command, cwd) for command in commands.values()] for _ in range(rounds + warms_up)][warms_up:]
    print("| Work | Seconds | × first | Peak MiB | Above first |\n|---|---|---|---|---|")
    for index, name in enumerate(commands):
        seconds, memory = (statistics.median(row[index][figure] for row in results) for figure in (0, 1))
        ratio = statistics.median(row[index][0] / row[0][0] for row in results)
        above = memory - statistics.median(row[0][1] for row in results)
        print(f"| {name} | {seconds:.2f} | {ratio:.2f} | {memory:.0f} | {above:.0f} |", flush=True)
    print()


def checkout():
    return Path(os.environ["YOLOSURGERY_RELEASES"]).resolve() / "master"


def stock_script(name, *arguments):
    return [
        sys.executable,
        Path(__file__).parents[1] / "tests" / "stock" / "launch.py",
        checkout(),
        checkout() / name,
        *arguments,
    ]


def small(folder):
    commands = {
        "`import torch`": FLOOR,
        "`convert`": [*TOOL, "convert", YOLOV5S, folder / "new.pt", "--force"],
        "`inspect`": [*TOOL, "inspect", YOLOV5S],
        "`--help`": [*TOOL, "--help"],
        "`--version`": [*TOOL, "--version"],
        "`import yolosurgery`": [sys.executable, "-c", "import yolosurgery"],
        "unchecked script": [sys.executable, "-c", REMAP, YOLOV5S, folder / "remapped.pt"],
    }
    compare(commands, rounds=11, cwd=checkout())


def large(folder):
    commands = {"`import torch`": FLOOR}
    for size, multiples in {"s": (0.33, 0.5), "m": (0.67, 0.75), "l": (1, 1), "x": (1.33, 1.25)}.items():
        path = folder / f"{size}.pt"
        run([sys.executable, "-c", MAKE_MIDRUN, path, *multiples])
        name = f"yolov5{size}, {path.stat().st_size / 2**20:.0f} MiB"
        commands[name] = [*TOOL, "convert", path, folder / "new.pt", "--force"]
    compare(commands, rounds=2)


def data_set(folder, copies):
    """A writable coco128, with each image there `copies` times."""
    root = folder / f"coco{128 * copies}"
    for kind in ("images", "labels"):
        for copy in range(copies):
            shutil.copytree(SHARED / "coco128" / kind / "train2017", root / kind / "train2017" / str(copy))
    subprocess.run(["chmod", "-R", "u+w", root], check=True)
    (root / "data.yaml").write_text(f"path: {root}\n{(SHARED / 'coco128' / 'data.yaml').read_text()}")
    return root / "data.yaml"


def verify(folder):
    data, new = data_set(folder, 1), folder / "conv.pt"
    run([*TOOL, "convert", YOLOV5S, new, "--force"])
    commands = {
        "`verify --data`, two": [*TOOL, "verify", YOLOV5S, new, "--data", data],
        "their forward passes": [sys.executable, "-c", FORWARD, data.parent, YOLOV5S, new],
        "`val.py`, one model": stock_script(
            "val.py", "--data", data, "--project", folder, "--device", "cpu", "--weights", new
        ),
    }
    compare(commands, rounds=2, warms_up=False)


def export(folder):
    run([*TOOL, "convert", YOLOV5S, new := folder / "conv.pt", "--force"])  # master cannot export a Focus
    commands = {
        "`export.py`": stock_script("export.py", "--weights", new, "--include", "onnx"),
        "`export`": [*TOOL, "export", new, folder / "ours.onnx", "--force"],
    }
    compare(commands, rounds=11)


def peaks(folder):
    run([sys.executable, "-c", MAKE_WIDE, wide := folder / "wide.pt", large := folder / "x.yaml"])
    options = ["--stem", "conv2-3", "--c3", "full", "--spp", "pool3", "--upsample", "deconv"]
    commands = {
        "`import torch`": FLOOR,
        "`convert` of yolov5x's yaml": [*TOOL, "convert", large, folder / "new.yaml", *options],
        "`export` of a 1,000-class yolov5n": [*TOOL, "export", wide, folder / "wide.onnx"],
    }
    compare(commands, rounds=1, warms_up=False)


def memory(folder):
    for copies in (1, 10):
        data = data_set(folder / "memory", copies)
        photos = sorted((SHARED / "crops" / "train" / "images").iterdir())[:: 20 // copies]
        for path in photos:
            (data.parent / "photos").mkdir(exist_ok=True)
            (data.parent / "photos" / path.name).symlink_to(path)
        model, options = YOLOV5S.with_name("crops_n.pt"), [data.parent / "photos", "--imgsz", 160, "--force"]
        commands = {
            f"verify --data, {128 * copies} images": ["verify", YOLOV5N, YOLOV5N, "--data", data, "--imgsz", 160],
            f"--recover, {len(photos)}": [
                "convert",
                model,
                folder / "r.pt",
                "--act",
                "relu",
                "--steps",
                10,
                "--recover",
                *options,
            ],
            f"--int8, {len(photos)}": [
                "export",
                model,
                folder / "q.onnx",
                "--int8",
                "--images",
                *options,
                "--imgsz",
                320,
            ],
        }
        for name, arguments in commands.items():
            print(f"{name}: peak {run([*TOOL, *arguments])[1]:.0f} MiB", flush=True)


if __name__ == "__main__":
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    compileall.compile_dir(Path(__file__).parents[1] / "yolosurgery", quiet=1)  # as installing does
    with tempfile.TemporaryDirectory() as temporary:
        for part in (small, large, verify, export, peaks, memory):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part(Path(temporary))
