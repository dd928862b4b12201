import inspect
import pydoc

import pytest

import yolosurgery
from yolosurgery.cli.commands import convert
from yolosurgery.options import FileOptions, Recover, RewriteOptions, forms_of
from yolosurgery.rewrites.table import REWRITES


def test_help_shows_every_option_of_the_command_line():
    flags = {parameter.name for parameter in convert.params} - {"as_json"}
    assert flags == inspect.signature(yolosurgery.convert).parameters.keys() - {
        "progress",
        "rewrites",
        "lossy_rewrites",
    }
    assert "'conv2-3'" in pydoc.render_doc(yolosurgery.rewrite)
    assert "target" not in inspect.signature(yolosurgery.rewrite).parameters
    assert FileOptions.__annotations__.keys() == {*RewriteOptions.__annotations__, *Recover.__annotations__} - {
        "sources"
    }


@pytest.mark.parametrize("option", {rewrite.option: None for rewrite in REWRITES})
def test_each_form_has_one_rewrite(option):
    assert sorted(form for rewrite in REWRITES if rewrite.option == option for form in rewrite.forms) == sorted(
        forms_of(option)
    )
