"""The commands and their options."""

from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from typing import Any, get_args

import click
from click import option

import yolosurgery
from yolosurgery.cli import flags
from yolosurgery.cli.flags import form, listed, single
from yolosurgery.cli.help import Command, under
from yolosurgery.cli.runtime import Group, keep_freed_memory, progress_bar, reporting
from yolosurgery.options import DEFAULT_BATCH, DEFAULT_OPSET, DEFAULT_STEPS, Runtime, SharedClasses, Toolchain
from yolosurgery.results import Document, Precision

_forks = under(
    "A fork, whose blocks are not stock (as in an official YOLOv5 release)", flags.repo, flags.python, flags.timeout
)


def _command(name: str) -> Callable[..., Document]:
    """Imported late, so that --help needs no torch. Unlike the package's, its errors name flags."""
    return getattr(import_module(f"yolosurgery.commands.{name}"), name)


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(yolosurgery.__version__, prog_name="yolosurgery")
def main() -> None:
    """Rewrite trained YOLOv5 checkpoints without retraining, and measure that they compute the same.

    \b
    Start with:
      yolosurgery inspect old.pt                        # what is it, and what can be done with it?
      yolosurgery convert old.pt new.pt --target v7.0   # load it in another YOLOv5
      yolosurgery export old.pt model.onnx --for rknn   # deploy it
      yolosurgery verify old.pt model.onnx              # is that still my model?

    Exit status: 0 done, 1 the models differ, 2 unusable input or request, or no verdict, 3 a bug of ours.
    """


@main.command(
    cls=Command,
    examples={
        "Replace Focus, which many exporters reject, with a convolution": "old.pt new.pt",
        "Load it in another release of YOLOv5": "old.pt new.pt --target v5.0",
        "Use ReLU for an NPU, and get the accuracy back with no labels": "old.pt new.pt --act relu --recover photos",
        "Do 35% less work": "old.pt new.pt --prune 0.35 --recover photos",
        "Add a class, and keep the trained ones": "old.pt new.pt --add-classes drone",
        "Get its yaml, to edit": "old.pt model.yaml",
        "Carry the weights into the edited yaml": "old.pt new.pt --cfg model.yaml",
    },
)
@click.argument("old")
@click.argument("new")
@under(
    "Load it elsewhere",
    form("target", "Write a file that this release loads and trains. v7.0 serves master; ultralytics cannot train it."),
    option("--strip", is_flag=True, help="Keep the weights that predict (the EMA), and drop the training state."),
)
@under(
    "Other blocks that compute the same",
    form(
        "stem",
        "The first layer. conv: one 6×6 convolution, as from v6.0. focus: Focus, as up to v5.0. conv7: a 7×7, where "
        "even kernels are rejected. conv2-3: a 2×2 and a 3×3, where kernels over 3×3 are slow.",
    ),
    form("spp", "The pooling block. sppf: as from v6.0. spp: as before. pool3: with only 3×3 pools."),
    form("upsample", "Upsample as a transposed convolution, for a device with no Resize."),
    form(
        "c3",
        "C3 as a plain chain of bottlenecks, with no split and no Concat, as for an ablation. full: exact, at "
        "about three times the work. full-fresh: textbook blocks, which need --recover or training.",
    ),
)
@under(
    "Other classes, levels, images or layers",
    listed("--classes", metavar="NAMES", help="Keep only these classes, in this order: names or indices."),
    listed("--add-classes", metavar="NAMES", help="Append these classes. They find nothing until they are trained."),
    option("--rename-class", multiple=True, metavar="OLD=NEW", callback=flags.renames, help="Rename one. Repeatable."),
    listed("--strides", metavar="8,16", help="Keep only these detection levels, and the layers that feed them."),
    single("--channels", type=int, metavar="N", help="Take images of 1 channel, or of more than 3."),
    single("--cfg", metavar="MODEL.yaml", help="Carry the weights into this architecture. For a state dict, its own."),
)
@under(
    "Changes to what it computes, which need --recover or --allow-lossy",
    form("act", "Replace every activation."),
    option("--slope", metavar="NUMBER", callback=flags.fraction, help="For leaky, such as 26/256.  [default: 0.1]"),
    listed("--layers", metavar="2,4", help="Limit --act and --c3 to these layers."),
    single("--prune", type=float, metavar="SHARE", help="Remove channels worth this share of the work, such as 0.35."),
    option("--allow-lossy", is_flag=True, help="Write the changed model as it is, to train it yourself."),
)
@under(
    "Getting the accuracy back",
    option(
        "--recover",
        metavar="IMAGES",
        multiple=True,
        help="Train it to imitate OLD on unlabelled photos: a folder, quoted glob, list or data yaml.",
    ),
    option("--steps", type=int, help=f"Of training. 0 only fits each layer in turn.  [default: {DEFAULT_STEPS}]"),
    option("--batch", type=int, help=f"Photos in each step.  [default: {DEFAULT_BATCH}]"),
    flags.imgsz,
    option("--device", metavar="DEVICE", help="cpu, cuda, cuda:N or mps.  [default: cuda if there is one]"),
    option("--seed", type=int, help="[default: 0]"),
    single("--data", metavar="DATA.yaml", help="Afterwards, measure mAP on this data set's validation images."),
    flags.map_gate,
)
@_forks
@flags.report
@flags.force
@reporting
def convert(old: str, new: str, recover: tuple[str, ...], **options: Any) -> Document:
    """Rewrite a checkpoint or model yaml, and check the result.

    NEW is written only if it computes the same as OLD, unless you ask for a change. With no option that says what to
    do, this means --stem conv.
    """
    if recover:
        keep_freed_memory()
    with progress_bar() if recover else nullcontext() as progress:
        return _command("convert")(old, new, recover=recover or None, progress=progress, **options)


@main.command(cls=Command, examples={"Find COCO's classes and your own with one model": "coco.pt mine.pt both.pt"})
@click.argument("models", nargs=-1, required=True, metavar="A B [MORE]... OUT")
@single(
    "--shared-classes",
    type=click.Choice(get_args(SharedClasses)),
    help="For a class name that several models have. join: one class, which finds what any of them found, mistakes "
    "included. first: only the first model's. separate: a class for each, such as person and person_2.",
)
@form("target", "Write a file for this release.  [default: v7.0, which also serves master]")
@flags.force
@reporting
def merge(models: tuple[str, ...], **options: Any) -> Document:
    """Make one model that finds what several find, with no training.

    Layers that they have in common are shared. If they have a class name in common, choose --shared-classes.
    """
    return _command("merge")(*models, **options)


@main.command(
    cls=Command,
    examples={"Its release, classes, anchors and layers": "old.pt", "A graph's inputs and outputs": "model.onnx"},
)
@click.argument("file")
@_forks
@reporting
def inspect(file: str, **options: Any) -> Document:
    """Describe a checkpoint, a model yaml or an exported graph.

    For the first two, it also says which rewrites apply, and what each toolchain would reject.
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
@under(
    "What to run them on",
    flags.images(help="A folder, file, quoted glob, .txt list or data yaml.  [default: two sample photos]"),
    single("--data", metavar="DATA.yaml", help="This data set's validation images, with mAP."),
    flags.imgsz,
    flags.device,
)
@under(
    "What B does not record",
    flags.pixels(help="The images that it takes: any of bgr, 0-255, gray, nhwc, uint8."),
    single("--precision", type=click.Choice(get_args(Precision)), help="What a folder of tensors was computed in."),
)
@under(
    "What passes. The defaults follow from the precision",
    option("--box-tolerance", type=float, metavar="PIXELS", help="For any box."),
    option("--score-tolerance", type=float, metavar="NUMBER", help="For scores, and relative errors."),
    option("--max-changed", type=float, metavar="SHARE", help="Of the detections: lost, gained or relabelled."),
    option("--max-map-drop", type=float, metavar="NUMBER", help="In mAP50 or mAP50-95: 0.02 is two points."),
    option("--accuracy-only", is_flag=True, help="For models that are meant to differ: gate on the mAP alone."),
)
@_forks
@flags.report
@flags.force
@reporting
def verify(a: str, b: str, images: tuple[str, ...], **options: Any) -> Document:
    """Check that B is still the model A, and say where it differs.

    Each is a checkpoint, or an .onnx, .tflite, OpenVINO .xml or ncnn .param file, or the folder that holds one. B may
    also be a folder of tensors that a device saved: one .npz for each of --images, named after it.
    """
    keep_freed_memory()
    with progress_bar("images") as progress:
        return _command("verify")(a, b, images=images or None, progress=progress, **options)


@main.command(
    cls=Command,
    examples={
        "As YOLOv5's export.py writes it": "old.pt model.onnx",
        "For a Rockchip NPU, with code that decodes its outputs": "old.pt model.onnx --for rknn --decoder",
        "In INT8, with its cost in mAP": "old.pt model.onnx --int8 --images photos --data data.yaml",
    },
)
@click.argument("model")
@click.argument("output", metavar="OUT.onnx")
@under(
    "For a toolchain",
    single("--for", "for_", type=click.Choice(get_args(Toolchain)), help="Its best form, and what to run next."),
    option("--decoder", is_flag=True, help="Also write OUT_decode.py and OUT_decode.h, from outputs to detections."),
    option("--opset", type=int, help=f"[default: {DEFAULT_OPSET}, or that of --for]"),
)
@under(
    "Its input",
    flags.imgsz,
    option("--batch", type=int, default=1, show_default=True, help="Images in each run."),
    option("--dynamic", is_flag=True, help="Accept any batch and image size."),
    flags.pixels(help="Take such images, with no preprocessing: any of bgr, 0-255, gray, nhwc, uint8."),
)
@under(
    "Its outputs, in place of decoded boxes",
    option("--raw-heads", is_flag=True, help="End at the head's convolutions, and write OUT.json for decoding."),
    option("--split-heads", is_flag=True, help="Raw heads, with the boxes and the scores in outputs of their own."),
    option("--sigmoid-heads", is_flag=True, help="Raw heads, after a Sigmoid."),
)
@under(
    "Its precision",
    option("--half", is_flag=True, help="fp16 weights, input and outputs."),
    option("--int8", is_flag=True, help="Quantise it, calibrated on --images."),
    listed("--float-layers", metavar="0,2", help="For --int8: keep these layers in floats."),
    single("--calibration", metavar="DIR", help="Write --images there as the model sees them, for another quantiser."),
)
@under(
    "The check",
    flags.images(help="To calibrate and check on: a folder, file, quoted glob, .txt list or data yaml."),
    single("--data", metavar="DATA.yaml", help="Check on this data set's validation images, with mAP."),
    flags.map_gate,
)
@_forks
@flags.force
@reporting
def export(model: str, output: str, images: tuple[str, ...], **options: Any) -> Document:
    """Write a checkpoint as ONNX, and verify it."""
    with progress_bar() if images or options["data"] else nullcontext() as progress:
        return _command("export")(model, output, images=images or None, progress=progress, **options)


@main.command(cls=Command, examples={"Did the rewrite make it faster here?": "old.pt new.pt --runtime onnxruntime"})
@click.argument("models", nargs=-1, required=True)
@under(
    "How to time them",
    option(
        "--runtime",
        "runtimes",
        multiple=True,
        type=click.Choice(get_args(Runtime)),
        help="For checkpoints and ONNX files. Repeatable.  [default: torch, or onnxruntime beside any graph]",
    ),
    flags.imgsz,
    flags.device,
    option("--rounds", type=int, default=30, show_default=True, help="Each runs every model once."),
)
@_forks
@reporting
def bench(models: tuple[str, ...], **options: Any) -> Document:
    """Time checkpoints and exported graphs side by side."""
    with progress_bar("rounds") as progress:
        return _command("bench")(*models, progress=progress, **options)


@main.command(cls=Command, examples={"See what a conversion prints": ""})
@reporting
def demo() -> Document:
    """Show four rewrites on an untrained model. Needs no download."""
    return _command("demo")()
