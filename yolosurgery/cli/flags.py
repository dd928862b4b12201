"""Kinds of option, and the options that several commands share."""

from fractions import Fraction
from functools import partial
from typing import Any

import click

from yolosurgery.options import forms_of


def renames(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    renames = {old.strip(): new.strip() for old, _, new in (pair.partition("=") for pair in pairs)}
    if len(renames) < len(pairs) or not all(old and new for old, new in renames.items()):
        raise click.BadParameter("write each as old=new, and name each class once")
    return renames


def fraction(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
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


single = partial(click.option, multiple=True, callback=_once)
listed = partial(click.option, multiple=True, callback=_joined)


def form(option: str, help_text: str) -> Any:
    return single(f"--{option}", type=click.Choice(forms_of(option)), help=help_text)


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    sides = [] if text is None else [side.strip() for side in text.split(",")]
    if len(sides) > 2 or not all(side.isdecimal() and len(side) < 9 for side in sides):
        raise click.BadParameter("write a size such as 640, or a height and a width such as 384,640")
    return (int(sides[0]), int(sides[-1])) if sides else None


repo = click.option("--repo", metavar="DIR", help="The folder of the code that trained it. This RUNS THAT CODE.")
python = click.option("--python", metavar="EXE", help="The interpreter for --repo, if it has its own environment.")
timeout = click.option("--timeout", type=float, metavar="SECONDS", help="For each step in --repo.  [default: 300]")
imgsz = click.option(
    "--imgsz", metavar="SIZE|H,W", callback=_size, help="Image size.  [default: the size that the model was trained at]"
)
map_gate = click.option(
    "--max-map-drop",
    type=float,
    metavar="NUMBER",
    help="Write nothing if mAP50 or mAP50-95 is more than this below the original's at its trained size: "
    "0.02 is two points.",
)
images = partial(click.option, "--images", metavar="PATH", multiple=True)
pixels = partial(listed, "--input", metavar="WORDS")
device = click.option("--device", default="cpu", show_default=True, help="cpu, cuda, cuda:N or mps.")
report = click.option("--report", metavar="OUT.html", help="Also write a page with the figures and sample detections.")
force = click.option("--force", is_flag=True, help="Replace output files that exist.")
