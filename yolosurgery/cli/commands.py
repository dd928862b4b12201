"""The commands: their arguments, examples and descriptions. Their flags come from `yolosurgery.options`."""

from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import click

import yolosurgery
from yolosurgery.cli.flags import flags_from
from yolosurgery.cli.help import Command
from yolosurgery.cli.runtime import Group, keep_freed_memory, progress_bar, reporting
from yolosurgery.options import (
    BenchOptions,
    ConvertOptions,
    ExportOptions,
    InspectOptions,
    MergeOptions,
    OptimizeOptions,
    PredictOptions,
    VerifyOptions,
)
from yolosurgery.results import Document


def _command(name: str) -> Callable[..., Document]:
    """Import a command's function. That happens late, so that --help needs no torch."""
    return getattr(import_module(f"yolosurgery.commands.{name}"), name)


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(yolosurgery.__version__, prog_name="yolosurgery")
def main() -> None:
    """Rewrite trained YOLOv5 checkpoints without retraining, and measure that they compute the same.

    \b
    Start with:
      yolosurgery inspect old.pt                        # what is it, and what can be done with it?
      yolosurgery convert old.pt new.pt --target v7.0   # load it in another YOLOv5
      yolosurgery export old.pt model.tflite            # deploy it
      yolosurgery optimize old.pt fast.onnx --images photos --speedup 2
      yolosurgery predict model.tflite photos           # see what it finds
      yolosurgery verify old.pt model.onnx              # is that still my model?

    The exit status is 0 on success, and 1 if the models differ or a goal is missed. It is 2 if the input or the request
    is unusable, or if there is too little evidence for a verdict. It is 3 for a bug in yolosurgery.
    """


@main.command(
    cls=Command,
    examples={
        "Replace Focus, which many exporters reject, with a convolution": "old.pt new.pt",
        "Turn that convolution back into Focus": "old.pt new.pt --stem focus",
        "Replace each C3 with full-width bottlenecks": "old.pt new.pt --c3 full",
        "Make it load in another release of YOLOv5": "old.pt new.pt --target v5.0",
        "Use ReLU for an NPU, and get the accuracy back with no labels": "old.pt new.pt --act relu --recover photos",
        "Remove 35% of the MACs; for speed, try `optimize` first": "old.pt new.pt --prune 0.35 --recover photos",
        "Add a class, and keep the trained ones": "old.pt new.pt --add-classes drone",
        "Write the model's yaml, so that you can edit it": "old.pt model.yaml",
        "Transfer the weights into the edited yaml": "old.pt new.pt --cfg model.yaml",
    },
)
@click.argument("old")
@click.argument("new")
@flags_from(ConvertOptions)
@reporting
def convert(old: str, new: str, **options: Any) -> Document:
    """Rewrite a checkpoint or model yaml, and check the result.

    NEW is written only if it computes the same as OLD, unless you ask for a lossy change. With no options, convert
    replaces Focus with a 6×6 convolution, as --stem conv does.
    """
    if options["recover"]:
        keep_freed_memory()
    with progress_bar() if options["recover"] else nullcontext() as progress:
        return _command("convert")(old, new, progress=progress, **options)


@main.command(cls=Command, examples={"Find COCO's classes and your own with one model": "coco.pt mine.pt both.pt"})
@click.argument("models", nargs=-1, required=True, metavar="A B [MORE]... OUT")
@flags_from(MergeOptions)
@reporting
def merge(models: tuple[str, ...], **options: Any) -> Document:
    """Merge several detectors into one model, with no training.

    The result has the classes of all. Identical layers are shared. If two models have the same class name, you have to
    choose --shared-classes.
    """
    return _command("merge")(*models, **options)


@main.command(
    cls=Command,
    examples={
        "Show its release, classes, anchors, history and layers": "old.pt",
        "Show a graph's inputs and outputs": "model.onnx",
    },
)
@click.argument("file")
@flags_from(InspectOptions)
@reporting
def inspect(file: str, **options: Any) -> Document:
    """Describe a checkpoint, a model yaml or an exported graph.

    For a checkpoint or a yaml, it also says which rewrites apply, and what each toolchain would reject.
    """
    return _command("inspect")(file, **options)


@main.command(
    cls=Command,
    examples={
        "Is this export still my model?": "old.pt model.onnx",
        "What does INT8 cost on my data?": "old.pt model.tflite --data data.yaml",
        "Has a changed model kept its mAP?": "old.pt small.pt --data data.yaml --accuracy-only --max-map-drop 0.03",
        "Does the device compute the same?": "old.pt saved-tensors --images calibration",
    },
)
@click.argument("a")
@click.argument("b")
@flags_from(VerifyOptions)
@reporting
def verify(a: str, b: str, **options: Any) -> Document:
    """Check that B is still the model A, and say where it differs.

    A and B are each a checkpoint, or an .onnx, .tflite, OpenVINO .xml, ncnn .param or .mlpackage file, or a folder
    that holds one. B may also be a folder of outputs that a device saved, with one .npz file for each of --images.
    """
    keep_freed_memory()
    with progress_bar("images") as progress:
        return _command("verify")(a, b, progress=progress, **options)


@main.command(
    cls=Command,
    examples={
        "Write ONNX with the inputs and outputs of YOLOv5's export.py": "old.pt model.onnx",
        "Put NMS into the graph, for a browser": "old.pt model.onnx --nms --input uint8,nhwc",
        "Write a file for ultralytics' YOLO() and its apps": "old.pt model.onnx --layout ultralytics",
        "Write an OpenVINO folder that detect.py reads": "old.pt best_openvino_model",
        "Compile for a Rockchip NPU, and write a decoder": "old.pt model.rknn --chip rk3588 --decoder",
        "Write INT8 TFLite, and measure its mAP": ("old.pt model.tflite --int8 --images photos --data data.yaml"),
    },
)
@click.argument("model")
@click.argument("output", metavar="OUT")
@flags_from(ExportOptions)
@reporting
def export(model: str, output: str, **options: Any) -> Document:
    """Export a checkpoint, and verify the file in its own runtime.

    The suffix of OUT chooses the format: .onnx, .tflite, .xml or _openvino_model (OpenVINO), .param or _ncnn_model
    (ncnn), .mlpackage (Core ML), and .rknn or _rknn_model.
    """
    with progress_bar() if options["images"] or options["data"] else nullcontext() as progress:
        return _command("export")(model, output, progress=progress, **options)


@main.command(
    cls=Command,
    examples={
        "Make it twice as fast, with no labels": "best.pt fast.onnx --images photos --speedup 2",
        "Find the fastest model that loses at most 0.02 of mAP": (
            "best.pt fast.tflite --data data.yaml --max-map-drop 0.02"
        ),
        "Keep the input size that a device needs": "best.pt fast.onnx --images photos --speedup 2 --imgsz 416",
    },
)
@click.argument("model")
@click.argument("output", metavar="OUT")
@flags_from(OptimizeOptions, first_sections=("Goal", "Search"))
@reporting
def optimize(model: str, output: str, **options: Any) -> Document:
    """Find the fastest export within an accuracy budget, by measuring.

    It tries smaller inputs, INT8, exact rewrites and fewer detection levels, and then ReLU and pruning if they could do
    better. Each candidate is timed on this machine. OUT and export's options choose the format and the runtime. Ctrl-C
    ends the search, and writes the best candidate so far.
    """
    keep_freed_memory()
    with progress_bar(shows_count=False) as progress:
        return _command("optimize")(model, output, progress=progress, **options)


@main.command(
    cls=Command,
    examples={
        "See what an exported file finds": "model.tflite photos --out detections",
        "Decode raw heads that another tool exported": "model.onnx photos --weights old.pt",
    },
)
@click.argument("model")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@flags_from(PredictOptions)
@reporting
def predict(model: str, sources: tuple[str, ...], **options: Any) -> Document:
    """Run a checkpoint or an exported file on images.

    Each SOURCE is an image, a folder, a quoted glob or a .txt list. With --json, boxes are in the image's own pixels.
    """
    keep_freed_memory()
    with progress_bar("images") as progress:
        return _command("predict")(model, *sources, progress=progress, **options)


@main.command(cls=Command, examples={"Did the rewrite make it faster here?": "old.pt new.pt --runtime onnxruntime"})
@click.argument("models", nargs=-1, required=True)
@flags_from(BenchOptions)
@reporting
def bench(models: tuple[str, ...], **options: Any) -> Document:
    """Time checkpoints and exported graphs side by side."""
    with progress_bar("rounds") as progress:
        return _command("bench")(*models, progress=progress, **options)


@main.command(cls=Command, examples={"See what a conversion prints": ""})
@reporting
def demo() -> Document:
    """Convert a small untrained model. This needs no download."""
    return _command("demo")()
