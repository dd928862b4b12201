"""Each option is declared once, and the command line, Python and the error messages all follow that declaration."""

import ast
import inspect
import pydoc
import re
from dataclasses import dataclass
from typing import Literal

import pytest

import yolosurgery
from tests import material
from yolosurgery import RequestError
from yolosurgery.cli import main
from yolosurgery.options import Options, forms_of, parsers
from yolosurgery.options.declaration import Needs, option
from yolosurgery.rewrites.table import REWRITES

PYTHON_ONLY = {"output", "progress", "rewrites", "lossy_rewrites", "cost"}


@dataclass(kw_only=True)
class Example(Options):
    fast: bool = option(False, "A switch.")
    mode: Literal["a", "b"] | None = option(None, "A choice.")
    level: int = option(3, "It configures --fast.", parse=parsers.integer_in(1, 9), belongs_to="fast")
    gate: bool = option(False, "It needs --mode.", needs=Needs("mode", "a mode"))


def test_options_that_are_not_given_keep_their_defaults():
    options = Example.parse({"fast": False, "mode": "b", "level": None})
    assert options == Example(mode="b", level=3)
    assert options.given == {"mode": "b"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"mode": "c"}, "--mode takes one of a, b, not 'c'"),
        ({"fast": True, "level": 10}, "--level takes a whole number"),
        ({"level": 3}, "--level belongs to --fast"),
        ({"gate": True}, "--gate needs a mode. Add --mode"),
        ({"speed": 1}, "no option 'speed'"),
    ],
)
def test_a_declaration_validates_its_option(values, message):
    with pytest.raises(RequestError, match=message):
        Example.parse(values)


@pytest.mark.parametrize("name", ["convert", "export", "verify", "inspect", "merge", "bench", "predict", "optimize"])
def test_python_takes_every_flag_of_the_command_line(name):
    flags = {parameter.name for parameter in main.commands[name].params if parameter.param_type_name == "option"}
    parameters = inspect.signature(getattr(yolosurgery, name)).parameters.values()
    keywords = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    assert flags - {"as_json", "verbose"} == keywords - PYTHON_ONLY


def test_help_in_python_shows_the_choices():
    assert "'conv2-3'" in pydoc.render_doc(yolosurgery.rewrite)


def test_a_live_rewrite_has_no_options_for_files():
    assert "target" not in inspect.signature(yolosurgery.rewrite).parameters


@pytest.mark.parametrize("name", {rewrite.option: None for rewrite in REWRITES})
def test_each_form_has_one_rewrite(name):
    forms = [form for rewrite in REWRITES if rewrite.option == name for form in rewrite.forms]
    assert sorted(forms) == sorted(forms_of(name))


def test_an_error_names_options_as_its_caller_writes_them(small, cli, tmp_path):
    with pytest.raises(RequestError, match="allow_lossy=True"):
        yolosurgery.convert(small, tmp_path / "new.pt", act="relu")
    assert "--allow-lossy" in cli("convert", small, tmp_path / "new.pt", "--act", "relu").stderr


def test_a_path_that_looks_like_a_flag_is_left_alone(tmp_path):
    path = tmp_path / "my --strip run" / "a.pt"
    with pytest.raises(yolosurgery.InputError, match=re.escape(str(path))):
        yolosurgery.convert(path, tmp_path / "new.pt")


def test_no_error_spells_out_one_of_our_flags():
    """A caller in Python could not pass it. `flag` gives the right spelling for both."""
    ours = {name for command in main.commands.values() for parameter in command.params for name in parameter.opts}
    found = []
    for path in (material.PROJECT / "yolosurgery").rglob("*.py"):
        raises = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Raise)]
        for node in (node for statement in raises for node in ast.walk(statement)):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and " " in node.value:
                prose = re.sub(r"`[^`]*`?", "", node.value)  # a whole shell command stays as it is
                found += [(path.name, name) for name in re.findall(r"--[a-z0-9-]+", prose) if name in ours]
    assert found == []
