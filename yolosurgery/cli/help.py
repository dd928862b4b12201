"""--help with examples, and with the options in sections."""

from collections.abc import Mapping
from typing import Any

import click

from yolosurgery.cli.flags import Flag
from yolosurgery.options.declaration import GENERAL


class Command(click.Command):
    """A click command whose help starts with examples. `examples` maps a user's goal to the arguments for it."""

    def __init__(self, *arguments: Any, examples: Mapping[str, str], **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.examples = examples

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for goal, arguments in self.examples.items():
                command_line = f"yolosurgery {self.name} {arguments}".strip()
                formatter.write(f"  # {goal}\n  {command_line}\n")

        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if isinstance(parameter, click.Option) and record:
                section = parameter.section if isinstance(parameter, Flag) else GENERAL
                sections.setdefault(section, []).append(record)
        for section, records in sections.items():
            with formatter.section(section):
                formatter.write_dl(records, col_max=22)
