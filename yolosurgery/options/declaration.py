"""How an option is declared, and how a caller's values become a validated options object.

    half: bool = option(False, "Use fp16 weights, input and outputs.", section="Precision")

That one field gives the flag `--half`, the keyword `half=`, its help and its default.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar, get_args, get_origin

from typing_extensions import Self

from yolosurgery.errors import RequestError
from yolosurgery.flags import flag

GENERAL = "General"  # the section of --help for options that name no other

Given = TypeVar("Given")
Value = TypeVar("Value")


class Parsed(Generic[Given, Value]):
    """The annotation of an option that callers pass as `Given`, and that `parse` turns into a `Value`.

    It exists for type checkers only. At run time the attribute simply holds the value.
    """

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: object) -> Value: ...

        def __set__(self, instance: object, value: Given) -> None: ...


class Needs(NamedTuple):
    """Another option without which this one is refused."""

    option: str  # its field name
    reason: str  # completes "This option needs ..."


@dataclass(frozen=True)
class Declaration:
    """Everything about an option but its name, type and default, which its dataclass field gives.

    Attributes:
        help: The text of `--help`. With None, the option exists only in Python.
        section: Its heading in `--help`.
        metavar: What `--help` calls its value.
        shown_default: Words for a default that is decided later, such as "the trained size".
        parse: Validates a given value and returns it normalised. Its second argument is the option's name for messages.
            Switches and `Literal` choices are validated without one.
        from_text: Converts the command line's text to a value that Python callers could pass. Raises ValueError.
        repeated: What a flag means if it is given several times: the "last" wins, differing values are an "error",
            they "join" into one comma-separated text, or they form a "list". Repeated choices are an error by default.
        belongs_to: The field name of an option that this one only configures, such as "recover" for `steps`.
        needs: An option that has to be given too.
        flag_name: The flag, if it is not the field's name.
        in_history: Whether the written file's history records it. False for one that has no bearing on the model or
            on its verdict.
    """

    help: str | None
    section: str = GENERAL
    metavar: str | None = None
    shown_default: str | None = None
    parse: Callable[[Any, str], Any] | None = None
    from_text: Callable[[Any], Any] | None = None
    repeated: Literal["last", "error", "join", "list"] = "last"
    belongs_to: str | None = None
    needs: Needs | None = None
    flag_name: str | None = None
    in_history: bool = True


def option(default: Any, help: str | None, **details: Any) -> Any:
    """Declare a dataclass field as an option. `details` are the attributes of `Declaration`."""
    return field(default=default, metadata={"declaration": Declaration(help, **details)})


def choices_of(annotation: Any) -> list[str]:
    """Return the words of the `Literal` in an annotation, such as `Literal["a", "b"] | None`."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in choices_of(member)]


def _accepted_type(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Parsed else annotation


def _may_be_private(annotation: Any) -> bool:
    """Return whether an annotation allows a path or a function, anywhere in it."""
    if (get_origin(annotation) or annotation) in (os.PathLike, Callable):
        return True
    return any(map(_may_be_private, get_args(annotation)))


def _as_json(value: Any) -> Any:
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return list(map(_as_json, value))
    return str(value)


@dataclass(frozen=True)
class Option:
    """A declared field of an options class."""

    name: str
    accepted_type: Any
    default: Any
    declaration: Declaration

    @classmethod
    def from_field(cls, declared: Field[Any]) -> "Option":
        """Read a field that `option` made."""
        return cls(declared.name, _accepted_type(declared.type), declared.default, declared.metadata["declaration"])

    @property
    def flag_name(self) -> str:
        """The flag, such as `--max-map-drop`."""
        return self.declaration.flag_name or _flag_name(self.name)

    @property
    def is_switch(self) -> bool:
        """Whether the flag takes no value."""
        return self.accepted_type is bool

    @property
    def in_messages(self) -> str:
        """The option as the caller writes it, for error messages."""
        return flag(self.flag_name, True if self.is_switch else None, keyword=self.name)

    def parse(self, value: Any) -> Any:
        """Validate a value that is not None, and return it normalised."""
        if self.declaration.parse:
            return self.declaration.parse(value, self.in_messages)
        if self.is_switch:
            return bool(value)
        choices = choices_of(self.accepted_type)
        if choices and value not in choices:
            raise RequestError(f"{self.in_messages} takes one of {', '.join(choices)}, not {value!r}.")
        return value


def _flag_name(field_name: str) -> str:
    return "--" + field_name.rstrip("_").replace("_", "-")  # `for_` is --for


@dataclass(kw_only=True)
class Options:
    """The base of every options dataclass.

    `parse` builds one from a caller's values, and validates them. The constructor and `dataclasses.replace` take values
    that are already valid. A field that `option` did not declare, such as a positional argument, is passed through.
    """

    variadic: ClassVar[str | None] = None  # the field that collects the positional arguments, as `*models` would

    # The options that the caller gave, by field name. None, and False for a switch, count as not given.
    given: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def declared(cls) -> dict[str, Option]:
        """Return the options that callers can pass, by name."""
        declared = [each for each in fields(cls) if "declaration" in each.metadata]
        return {each.name: Option.from_field(each) for each in declared}

    @classmethod
    def signature(cls) -> inspect.Signature:
        """Return the signature of the Python function that takes these options."""
        return inspect.Signature(list(cls._parameters()))

    @classmethod
    def _parameters(cls) -> Iterator[inspect.Parameter]:
        declared = cls.declared()
        for name, parameter in inspect.signature(cls).parameters.items():
            if name == cls.variadic:
                yield inspect.Parameter(name, inspect.Parameter.VAR_POSITIONAL, annotation=object)
            elif name in declared:
                # An option that configures another is refused without it, even with its default value.
                default = None if declared[name].declaration.belongs_to else parameter.default
                yield parameter.replace(annotation=declared[name].accepted_type, default=default)
            elif name != "given":
                yield parameter

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate a caller's values, by field name, and return the options. Raises RequestError."""
        cls.check_names(values)
        declared = cls.declared()
        passed_through = {name: value for name, value in values.items() if name not in declared}
        given = {}
        for name, declaration in declared.items():
            value = values.get(name)
            if value is not None:
                value = declaration.parse(value)
            if value is not None and value is not False:
                given[name] = value
        for name in given:
            _check_companions(declared[name], declared, given)
        options = cls(**passed_through, **given, given=given)
        options.check()
        return replace(options, **options.implied())

    @classmethod
    def check_names(cls, values: Mapping[str, Any]) -> None:
        """Refuse a keyword that is not one of these options."""
        unknown = sorted(values.keys() - cls.signature().parameters.keys())
        if unknown:
            raise RequestError(f"There is no option {unknown[0]!r}. The options are {', '.join(cls.declared())}.")

    def check(self) -> None:
        """Refuse options that contradict each other. Each has already been validated alone."""

    def implied(self) -> dict[str, Any]:
        """Return the values of options whose default depends on the others."""
        return {}

    def for_history(self) -> dict[str, Any]:
        """Return the options that are not at their defaults, as JSON values. Paths and functions become True."""
        recorded = {}
        for name, declared in self.declared().items():
            value = getattr(self, name)
            if declared.declaration.in_history and value != declared.default:
                recorded[name] = _may_be_private(declared.accepted_type) or _as_json(value)
        return recorded


def _check_companions(checked: Option, declared: Mapping[str, Option], given: Mapping[str, Any]) -> None:
    """Refuse an option that was given without the one that it belongs to or needs."""
    owner = checked.declaration.belongs_to
    if owner and owner not in given:
        raise RequestError(
            f"{checked.in_messages} belongs to {declared[owner].in_messages}. Add that, or leave it out."
        )
    needs = checked.declaration.needs
    if needs and needs.option not in given:
        raise RequestError(f"{checked.in_messages} needs {needs.reason}. Add {declared[needs.option].in_messages}.")
