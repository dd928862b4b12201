"""The click options of a command, built from the declarations of its options dataclass."""

from collections.abc import Callable, Sequence
from functools import partial
from types import NoneType
from typing import Any, get_args

import click

from yolosurgery.options.declaration import GENERAL, Option, Options, choices_of
from yolosurgery.options.shared import FORK_SECTION

_LAST_SECTIONS = {FORK_SECTION: 1, GENERAL: 2}


class Flag(click.Option):
    """A click option that knows its section of --help."""

    def __init__(self, *arguments: Any, section: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.section = section


def flags_from(options_class: type[Options], first_sections: Sequence[str] = ()) -> Callable[[Any], Any]:
    """Return a decorator that gives a click command one flag for each declared option that has a help text.

    `first_sections` lead in --help, even if the class inherits other options.
    """
    ranks = {section: number - len(first_sections) for number, section in enumerate(first_sections)} | _LAST_SECTIONS
    options = [option for option in options_class.declared().values() if option.declaration.help]
    options.sort(key=lambda option: ranks.get(option.declaration.section, 0))

    def decorate(function: Any) -> Any:
        for option in reversed(options):
            function = _click_option(option)(function)
        return function

    return decorate


def _click_option(option: Option) -> Callable[[Any], Any]:
    """Build one flag. If it is not given, its value is None, so that the declared default applies."""
    declaration = option.declaration
    settings: dict[str, Any] = {"cls": Flag, "section": declaration.section, "help": _help_text(option)}
    if option.is_switch:
        settings["is_flag"] = True
    else:
        settings["type"] = _click_type(option)
        settings["metavar"] = declaration.metavar
        settings["multiple"] = True
        settings["callback"] = partial(_value_of, option)
    return click.option(option.flag_name, option.name, **settings)


def _help_text(option: Option) -> str | None:
    default = option.declaration.shown_default
    if default is None and not option.is_switch and option.default is not None:
        default = str(option.default)
    return f"{option.declaration.help}  [default: {default}]" if default else option.declaration.help


def _click_type(option: Option) -> Any:
    if (choices := choices_of(option.accepted_type)) and option.declaration.repeated != "join":
        return click.Choice(choices)
    members = set(get_args(option.accepted_type) or [option.accepted_type]) - {NoneType}
    if members in ({int}, {float}) and not option.declaration.from_text:
        return members.pop()
    return str


def _value_of(option: Option, context: click.Context, parameter: click.Parameter, values: Sequence[Any]) -> Any:
    """Combine every occurrence of a flag into the value that a Python caller would pass."""
    if not values:
        return None
    repeated = option.declaration.repeated
    is_exclusive = repeated == "error" or (repeated == "last" and choices_of(option.accepted_type))
    if is_exclusive and len(set(values)) > 1:
        raise click.BadParameter(f"choose one of {' and '.join(map(str, values))}")

    value: Any = values[-1]
    if repeated == "join":
        value = ",".join(values)
    elif repeated == "list":
        value = tuple(values)
    if option.declaration.from_text is None:
        return value
    try:
        return option.declaration.from_text(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error
