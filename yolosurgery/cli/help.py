"""--help with examples, and with the options under headings."""

from collections.abc import Callable, Mapping
from typing import Any

import click

Decorator = Callable[[Any], Any]


class Command(click.Command):
    def __init__(self, *arguments: Any, examples: Mapping[str, str], **options: Any) -> None:
        """`examples` has, for what a user wants, the arguments that do it."""
        super().__init__(*arguments, **options)
        self.examples = examples

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for purpose, arguments in self.examples.items():
                formatter.write(f"  # {purpose}\n  {f'yolosurgery {self.name} {arguments}'.strip()}\n")
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                sections.setdefault(vars(parameter).get("heading", "General"), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=22)


def under(heading: str, *options: Decorator) -> Decorator:
    def decorate(function: Any) -> Any:
        for option in reversed(options):
            function = option(function)
            function.__click_params__[-1].heading = heading
        return function

    return decorate
