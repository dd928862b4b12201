"""How a function of one options dataclass becomes a command that takes keyword arguments."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

from yolosurgery.flags import spelled_as_keywords
from yolosurgery.options import Options
from yolosurgery.safety.memory import translate_out_of_memory

Arguments = ParamSpec("Arguments")
CommandOptions = TypeVar("CommandOptions", bound=Options)
Report = TypeVar("Report")


def takes(
    options_class: Callable[Arguments, CommandOptions],
) -> Callable[[Callable[[CommandOptions], Report]], Callable[Arguments, Report]]:
    """Decorate `run(options)` so that callers pass the fields of `options_class` as its arguments.

    The arguments are validated before `run` is called. `help()` and type checkers see the fields as the signature.
    """
    cls = cast(type[CommandOptions], options_class)
    signature = cls.signature()

    def decorate(run: Callable[[CommandOptions], Report]) -> Callable[Arguments, Report]:
        @wraps(run)
        def command(*arguments: Any, **keywords: Any) -> Report:
            cls.check_names(keywords)
            return run(cls.parse(signature.bind(*arguments, **keywords).arguments))

        returns = inspect.signature(run).return_annotation
        vars(command)["__signature__"] = signature.replace(return_annotation=returns)
        return command

    return decorate


def takes_any_number(
    options_class: type[CommandOptions],
) -> Callable[[Callable[[CommandOptions], Report]], Callable[..., Report]]:
    """Decorate as `takes` does, for options with a `variadic` field, which type checkers cannot follow."""
    return takes(options_class)


def for_python(command: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a command for callers in Python, whose error messages name keyword arguments and not flags."""

    @wraps(command)
    def call(*arguments: Any, **keywords: Any) -> Any:
        with spelled_as_keywords(), translate_out_of_memory():
            return command(*arguments, **keywords)

    return call
