"""The commands and their options."""

from collections.abc import Callable
from contextlib import nullcontext
from fractions import Fraction
from functools import partial
from importlib import import_module
from typing import Any, get_args

import click

import yolosurgery
from yolosurgery.cli.runtime import Group, progress_bar, reporting
from yolosurgery.options import DEFAULT_BATCH, DEFAULT_OPSET, DEFAULT_STEPS, Runtime, Toolchain, forms_of
from yolosurgery.results import Document, Precision


def _command(name: str) -> Callable[..., Document]:
    """Imported late, so that --help needs no torch. Unlike the package's, its errors name flags."""
    return getattr(import_module(f"yolosurgery.commands.{name}"), name)


def _renames(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    renames = {old.strip(): new.strip() for old, _, new in (pair.partition("=") for pair in pairs)}
    if len(renames) < len(pairs) or not all(old and new for old, new in renames.items()):
        raise click.BadParameter("write each as old=new, and name each class once")
    return renames


def _fraction(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else float(Fraction(text))
    except (ValueError, ZeroDivisionError, OverflowError) as error:
        raise click.BadParameter("write a number, such as 0.1 or 26/256") from error


def _once(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    """click would silently keep the last of several."""
    if len(set(values)) > 1:
        raise click.BadParameter(f"choose one of {' and '.join(values)}")
    return values[0] if values else None


def _joined(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> str | None:
    return ",".join(values) if values else None


_single = partial(click.option, multiple=True, callback=_once)
_list = partial(click.option, multiple=True, callback=_joined)


def _form(option: str, help_text: str) -> Any:
    return _single(f"--{option}", type=click.Choice(forms_of(option)), help=help_text)


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    sides = [] if text is None else [side.strip() for side in text.split(",")]
    if len(sides) > 2 or not all(side.isdecimal() and len(side) < 9 for side in sides):
        raise click.BadParameter("write a size such as 640, or a height and a width such as 384,640")
    return (int(sides[0]), int(sides[-1])) if sides else None


_repo = click.option(
    "--repo", metavar="DIR", help="The folder of a fork or a release, to run the model in. This RUNS ITS CODE."
)
_python = click.option("--python", metavar="EXE", help="The interpreter for --repo, if it has its own environment.")
_timeout = click.option("--timeout", type=float, metavar="SECONDS", help="For each step in --repo.  [default: 300]")
_sized = partial(click.option, "--imgsz", metavar="SIZE|H,W", callback=_size)
_imgsz = _sized(help="Image size.  [default: 640; classifiers 224]")
_images = partial(click.option, "--images", metavar="PATH", multiple=True)
_input = partial(_list, "--input", metavar="WORDS")
_device = click.option("--device", default="cpu", show_default=True, help="cpu, cuda or cuda:N.")
_report = click.option("--report", metavar="OUT.html", help="Also write a self-contained page.")
_force = click.option("--force", is_flag=True, help="Replace output files that exist.")


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(yolosurgery.__version__, prog_name="yolosurgery")
def main() -> None:
    """Rewrite trained YOLOv5 checkpoints without retraining, and measure that they compute the same.

    Exit status: 0 done, 1 the models differ, 2 unusable input or request, or no verdict, 3 a bug of ours.
    """


@main.command()
@click.argument("old")
@click.argument("new")
@_form("stem", "The first layer's form. conv is the 6×6 convolution.")
@_form("c3", "C3 blocks as full-width bottlenecks: full is exact, full-fresh needs --recover or training.")
@_list("--layers", metavar="2,4", help="Limit --c3 and --act to these layers.")
@_form("spp", "The pooling block's form. pool3 uses only 3×3 pools.")
@_form("upsample", "Upsample layers as transposed convolutions.")
@_list("--classes", metavar="NAMES", help="Keep only these classes, in this order: names or indices.")
@_list("--add-classes", metavar="NAMES", help="Append these classes, silent until trained, and keep the trained ones.")
@click.option("--rename-class", multiple=True, metavar="OLD=NEW", callback=_renames, help="Rename a class. Repeatable.")
@_list("--strides", metavar="8,16", help="Keep only these detection levels, and the layers that feed them.")
@_single("--channels", type=int, metavar="N", help="Take images of 1 channel, or of more than 3.")
@_single(
    "--cfg", metavar="MODEL.yaml", help="Carry the weights into this architecture. For a state dict: its own yaml."
)
@_form("act", "Replace every activation. Needs --recover, or training.")
@click.option("--slope", metavar="NUMBER", callback=_fraction, help="For --act leaky, such as 26/256.  [default: 0.1]")
@_single("--prune", type=float, metavar="SHARE", help="Remove this share of the multiply-adds, such as 0.35.")
@click.option(
    "--recover",
    metavar="IMAGES",
    multiple=True,
    help="Mend a lossy change with unlabelled photos: a folder, quoted glob, list or data yaml.",
)
@click.option("--steps", type=int, help=f"Of --recover's training. 0 is the refit alone.  [default: {DEFAULT_STEPS}]")
@click.option("--batch", type=int, help=f"Photos in each step.  [default: {DEFAULT_BATCH}]")
@_sized(help="For --recover.  [default: the size that OLD was trained at, if it says; else 640]")
@click.option("--device", metavar="DEVICE", help="For --recover: cpu, cuda or cuda:N.  [default: any GPU]")
@click.option("--seed", type=int, help="For --recover.  [default: 0]")
@_single("--data", metavar="DATA.yaml", help="After --recover, measure mAP on this data set's validation images.")
@click.option("--max-map-drop", type=float, metavar="NUMBER", help="Write nothing if mAP50 or mAP50-95 drops more.")
@_form("target", "Write a file for this release. v7.0 also serves master.")
@click.option("--strip", is_flag=True, help="Keep the EMA weights and drop the training state.")
@click.option("--allow-lossy", is_flag=True, help="Permit a lossy option without --recover, to train it yourself.")
@_repo
@_python
@_timeout
@_report
@_force
@reporting
def convert(old: str, new: str, recover: tuple[str, ...], **options: Any) -> Document:
    """Rewrite a checkpoint or model yaml, and check the result.

    NEW is written only if it computes the same as OLD, unless a lossy option asks for a change. With no rewrite
    option, --target or --strip, this means --stem conv. If only NEW is a yaml, it gets OLD's, with the trained anchors.
    """
    with progress_bar() if recover else nullcontext() as progress:
        return _command("convert")(old, new, recover=recover or None, progress=progress, **options)


@main.command()
@click.argument("models", nargs=-1, required=True, metavar="A B [MORE]... OUT")
@_form("target", "Write a file for this release.  [default: v7.0, which also serves master]")
@_force
@reporting
def merge(models: tuple[str, ...], **options: Any) -> Document:
    """Make one model that finds what each of two or more finds, with no training.

    Layers that they have in common are shared, and classes of the same name become one.
    """
    return _command("merge")(*models, **options)


@main.command()
@click.argument("file")
@_repo
@_python
@_timeout
@reporting
def inspect(file: str, **options: Any) -> Document:
    """Describe a checkpoint or yaml, and which rewrites apply; or an exported graph."""
    return _command("inspect")(file, **options)


@main.command()
@click.argument("a")
@click.argument("b")
@_images(help="A folder, a file or a quoted glob.  [default: two sample photos]")
@_single("--data", metavar="DATA.yaml", help="Compare on this data set's validation images, with mAP.")
@click.option("--accuracy-only", is_flag=True, help="For models that are meant to differ: gate on the mAP alone.")
@_imgsz
@_input(help="What B takes, as given to export, if B does not record that.")
@_single("--precision", type=click.Choice(get_args(Precision)), help="Of a folder of tensors, if they do not show it.")
@_device
@click.option("--box-tolerance", type=float, metavar="PIXELS", help="The defaults follow from the precision.")
@click.option("--score-tolerance", type=float, metavar="NUMBER", help="For scores, and relative errors.")
@click.option("--max-changed", type=float, metavar="SHARE", help="Of the boxes: lost, gained or relabelled.")
@click.option("--max-map-drop", type=float, metavar="NUMBER", help="In mAP50 or mAP50-95, from A to B.")
@_repo
@_python
@_timeout
@_report
@_force
@reporting
def verify(a: str, b: str, images: tuple[str, ...], **options: Any) -> Document:
    """Check that B is still the model A.

    Each is a checkpoint, or an .onnx, .tflite, OpenVINO .xml or ncnn .param file. B may also be a folder of tensors
    that a device saved: one .npz for each of --images, named after it.
    """
    with progress_bar("images") as progress:
        return _command("verify")(a, b, images=images or None, progress=progress, **options)


@main.command()
@click.argument("model")
@click.argument("output", metavar="OUT.onnx")
@_single(
    "--for",
    "for_",
    type=click.Choice(get_args(Toolchain)),
    help="The form that measures best there, and what to run next.",
)
@_imgsz
@click.option("--dynamic", is_flag=True, help="Accept any batch and image size.")
@click.option("--batch", type=int, default=1, show_default=True, help="Images in each run.")
@click.option("--opset", type=int, help=f"[default: {DEFAULT_OPSET}, or that of --for]")
@click.option("--half", is_flag=True, help="fp16 weights, input and outputs.")
@click.option("--raw-heads", is_flag=True, help="End at the head's convolutions, and write OUT.json for decoding.")
@click.option("--split-heads", is_flag=True, help="Raw heads, with the boxes and the scores in outputs of their own.")
@click.option("--sigmoid-heads", is_flag=True, help="Raw heads, after a Sigmoid.")
@_input(help="Take such images, with no preprocessing: any of bgr, 0-255, gray, nhwc, uint8.")
@click.option("--int8", is_flag=True, help="Quantise it, calibrated on --images.")
@_list("--float-layers", metavar="0,2", help="For --int8: keep these layers in floats.")
@_images(help="To calibrate and check on: a folder, a file or a quoted glob.")
@_single("--data", metavar="DATA.yaml", help="Check on this data set's validation images, with mAP.")
@click.option("--max-map-drop", type=float, metavar="NUMBER", help="Write nothing if mAP50 or mAP50-95 drops more.")
@_single("--calibration", metavar="DIR", help="Write --images there as the model sees them, with list.txt.")
@click.option("--decoder", is_flag=True, help="Also write OUT_decode.py and OUT_decode.h, from outputs to detections.")
@_repo
@_python
@_timeout
@_force
@reporting
def export(model: str, output: str, images: tuple[str, ...], **options: Any) -> Document:
    """Write a checkpoint as ONNX, and verify it."""
    with progress_bar() if images or options["data"] else nullcontext() as progress:
        return _command("export")(model, output, images=images or None, progress=progress, **options)


@main.command()
@click.argument("models", nargs=-1, required=True)
@click.option(
    "--runtime",
    "runtimes",
    multiple=True,
    type=click.Choice(get_args(Runtime)),
    help="For checkpoints and ONNX files. Repeatable.  [default: torch, or onnxruntime beside any graph]",
)
@_imgsz
@_device
@click.option("--rounds", type=int, default=30, show_default=True)
@_repo
@_python
@_timeout
@reporting
def bench(models: tuple[str, ...], **options: Any) -> Document:
    """Time checkpoints and exported graphs side by side."""
    with progress_bar("rounds") as progress:
        return _command("bench")(*models, progress=progress, **options)


@main.command()
@reporting
def demo() -> Document:
    """Convert a seeded, untrained model. Needs no download."""
    return _command("demo")()
