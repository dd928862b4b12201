"""The commands and their options."""

from fractions import Fraction
from typing import Any

import click

import yolosurgery
from yolosurgery.cli.runtime import Group, reporting
from yolosurgery.options import TARGETS, forms_of
from yolosurgery.results import Document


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


def _form(option: str, help_text: str) -> Any:
    return click.option(f"--{option}", type=click.Choice(forms_of(option)), help=help_text)


_force = click.option("--force", is_flag=True, help="Replace output files that exist.")


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(yolosurgery.__version__, prog_name="yolosurgery")
def main() -> None:
    """Rewrite trained YOLOv5 checkpoints without retraining, and measure that they compute the same.

    Exit status: 0 done, 1 the models differ, 2 unusable input or request.
    """


@main.command()
@click.argument("old")
@click.argument("new")
@_form("stem", "The first layer's form. conv is the 6×6 convolution.")
@_form("c3", "C3 blocks as full-width bottlenecks: full is exact, full-fresh is untrained.")
@click.option("--layers", metavar="2,4", help="Limit --c3 to these layers.")
@_form("spp", "The pooling block's form. pool3 uses only 3×3 pools.")
@_form("upsample", "Upsample layers as transposed convolutions.")
@click.option("--classes", metavar="NAMES", help="Keep only these classes, in this order: names or indices.")
@click.option("--rename-class", multiple=True, metavar="OLD=NEW", callback=_renames, help="Rename a class. Repeatable.")
@_form("act", "Replace every activation. The result needs training.")
@click.option("--slope", metavar="NUMBER", callback=_fraction, help="For --act leaky, such as 26/256.  [default: 0.1]")
@click.option("--target", type=click.Choice(TARGETS), help="Write a file for this release. v7.0 also serves master.")
@click.option("--strip", is_flag=True, help="Keep the EMA weights and drop the training state.")
@click.option("--allow-lossy", is_flag=True, help="Permit options that change what the model computes.")
@_force
@reporting
def convert(old: str, new: str, **options: Any) -> Document:
    """Rewrite a checkpoint or model yaml, and check the result.

    NEW is written only if it computes the same as OLD. With no rewrite option and no --target, this
    means --stem conv.
    """
    return yolosurgery.convert(old, new, **options)


@main.command()
@click.argument("file")
@reporting
def inspect(file: str) -> Document:
    """Describe a checkpoint or yaml, and which rewrites apply."""
    return yolosurgery.inspect(file)


@main.command()
@reporting
def demo() -> Document:
    """Convert a seeded, untrained model. Needs no download."""
    from yolosurgery.demo import demo

    return demo()
