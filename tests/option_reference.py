"""Writes docs/options.md from the commands and their declared options: `python -m tests.option_reference`."""

import inspect
from itertools import groupby
from pathlib import Path

import click

from yolosurgery.cli import main
from yolosurgery.cli.flags import Flag

PAGE = Path(__file__).parents[1] / "docs" / "options.md"
_INTRODUCTION = """# Options

This page is generated from the options' declarations, and has the same text as each command's `--help`. Every command
also takes `--json`, `--verbose` and `--help`. In Python, each option is a keyword with `_` for `-`.
"""


def _row(flag, context):
    usage, _ = flag.get_help_record(context)
    text, _, default = flag.help.partition("  [default: ")
    cells = [f"`{usage}`", text, default.removesuffix("]")]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _section(name, command):
    context = click.Context(command, info_name=f"yolosurgery {name}")
    usage = " ".join(["yolosurgery", name, *command.collect_usage_pieces(context)])
    lines = [f"## {name}", "", f"`{usage}`", "", inspect.cleandoc(command.help), ""]
    flags = [parameter for parameter in command.params if isinstance(parameter, Flag)]
    titles = list(dict.fromkeys(flag.section for flag in flags))
    for title, group in groupby(sorted(flags, key=lambda flag: titles.index(flag.section)), lambda flag: flag.section):
        lines += [f"| {title} | | Default |", "|---|---|---|", *(_row(flag, context) for flag in group), ""]
    return "\n".join(lines)


def render():
    """Return the page's text."""
    return "\n".join([_INTRODUCTION, *(_section(name, command) for name, command in main.commands.items())])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8", newline="\n")
