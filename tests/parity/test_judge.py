"""How findings add up to a verdict, and that every check and every code is wired in."""

import ast
import importlib
import inspect
import pkgutil
import random
import re

import pytest

from tests import material, synthetic
from yolosurgery import UndecidedError
from yolosurgery.parity import checks, findings, judge
from yolosurgery.parity.evidence import ConversionScope
from yolosurgery.parity.findings import doubt, failure, limitation, note, shortfall
from yolosurgery.parity.judge import Verdict, judge_conversion, run_checks
from yolosurgery.report.findings import SENTENCES, require_decided, sentence
from yolosurgery.results import Measure

BLOCKS_ONLY = limitation("whole_model_not_run", error=None)


@pytest.mark.parametrize(
    ("found", "word"),
    [
        ([], "PASS"),
        ([note("layers_hidden")], "PASS"),
        ([BLOCKS_ONLY], "PASS (blocks only)"),
        ([BLOCKS_ONLY, limitation("lossy_change")], "CHANGED"),
        ([limitation("lossy_change"), limitation("distilled")], "RECOVERED"),
        ([limitation("distilled"), shortfall("no_better_weights")], "CHANGED"),
        ([limitation("accuracy_only")], "PASS (accuracy only)"),
        ([doubt("input_independent"), failure("head_features_differ")], "FAIL"),
    ],
)
def test_the_severities_decide_the_word(found, word):
    assert Verdict(found).word == word


def test_a_limitation_with_no_word_of_its_own_is_never_a_pass():
    with pytest.raises(ValueError, match="newly_added"):
        print(Verdict([limitation("newly_added")]).word)


def test_a_doubt_is_never_a_pass():
    verdict = judge_conversion(ConversionScope(), Verdict([doubt("input_independent")]))
    with pytest.raises(UndecidedError, match="No verdict. A's output barely depends on the image"):
        require_decided(verdict)
    with pytest.raises(RuntimeError):
        print(verdict.word)


@pytest.mark.parametrize(("in_repo", "word"), [([], "PASS"), ([BLOCKS_ONLY], "PASS (blocks only)")])
def test_a_whole_run_in_the_repo_makes_up_for_ours(in_repo, word):
    assert judge_conversion(ConversionScope(), Verdict([BLOCKS_ONLY]), Verdict(in_repo)).word == word


def test_the_order_of_the_checks_does_not_matter():
    def codes(in_order):
        b = synthetic.Detector("int8", on_images=lambda images: images.flip(1), anchors=synthetic.ANCHORS * 2)
        return sorted(finding.code for finding in run_checks(in_order, synthetic.verification(b)).findings)

    every_check = [*judge.OUTPUT_CHECKS, *judge.FOLLOW_UP_CHECKS, *judge.NON_OUTPUT_CHECKS]
    assert len(set(codes(every_check))) >= 3
    assert codes(random.Random(0).sample(every_check, len(every_check))) == codes(every_check)


def test_the_judge_runs_every_check():
    source = inspect.getsource(judge)
    for module in pkgutil.iter_modules(checks.__path__):
        members = vars(importlib.import_module(f"{checks.__name__}.{module.name}"))
        defined = [
            name for name, value in members.items() if name.startswith("check_") and value.__globals__ is members
        ]
        assert [name for name in defined if f"{module.name}.{name}" not in source] == []


def codes_in_use():
    """Return the codes that the package passes to the functions of `parity.findings`."""
    makers = {name for name, value in vars(findings).items() if inspect.isfunction(value)} | {"report"}
    codes = set()
    for path in (material.PROJECT / "yolosurgery" / "parity").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in makers:
                codes.update(argument.value for argument in node.args if isinstance(argument, ast.Constant))
    return codes


def test_every_code_has_a_sentence_and_every_sentence_a_code():
    assert codes_in_use() == SENTENCES.keys()


def test_every_code_is_in_the_docs():
    documented = set(re.findall(r"`(\w+)`", (material.PROJECT / "docs" / "reports.md").read_text("utf-8")))
    assert SENTENCES.keys() - documented == set()


def test_a_failure_in_a_secondary_output_is_one_whole_sentence():
    measure = Measure("boxes", 2.0, 0.1, 0.05, "px")
    found = failure("output_differs", scope="raw maps", measure=measure, shapes=None, subject="model")
    assert sentence(found) == "In the raw maps of the model, the boxes differ by 2 px, over the tolerance of 0.05 px."
