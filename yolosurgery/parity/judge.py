"""The judge: the only source of a verdict, for every command.

It runs a list of independent checks on some evidence. The severities of their findings, which `findings.py` defines,
decide:

1. Any failure gives FAIL.
2. Otherwise, any doubt gives no verdict. A comparison that could not have failed is a doubt, never a pass.
3. Otherwise, any shortfall gives CHANGED.
4. Otherwise, the limitations choose the word from `_WORD_FOR_LIMITATION`. With none, it is PASS.
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch

from yolosurgery.backends.runner import Runner
from yolosurgery.parity.checks import (
    accuracy,
    conversion,
    goal,
    graphs,
    int8,
    layers,
    lossy,
    metadata,
    nms,
    outputs,
    recovery,
    runners,
)
from yolosurgery.parity.conversion import ConversionComparison
from yolosurgery.parity.diagnosis import diagnose
from yolosurgery.parity.evidence import (
    AccuracyEvidence,
    CandidateEvidence,
    ConversionEvidence,
    ConversionScope,
    Evidence,
    LossyEvidence,
    RecoveryEvidence,
    VerificationEvidence,
)
from yolosurgery.parity.findings import cause, doubt, failure, limitation, note
from yolosurgery.parity.metrics.rounding import measure_rounding_errors, runs_in_fp64
from yolosurgery.parity.nms_evidence import NmsEvidence
from yolosurgery.parity.tolerances import LAYERS
from yolosurgery.parity.verification import ImageComparison
from yolosurgery.results import Finding, LayerDifference, Severity, VerdictWord

AnyEvidence = TypeVar("AnyEvidence")
Measured = TypeVar("Measured", VerificationEvidence, ConversionEvidence)
Check = Callable[[AnyEvidence], Iterable[Finding]]

# The order within a list never changes the verdict. It orders the report, and the first failure is its headline.

# For `verify` and `export`. A failure of one of these means that the outputs differ, so the judge looks for its cause.
OUTPUT_CHECKS: Sequence[Check[VerificationEvidence]] = (
    outputs.check_worst_errors,
    outputs.check_detections,
    accuracy.check_map,
    int8.check_layers_are_matched,
    int8.check_hidden_layers,
    int8.check_layer_noise,
    int8.check_mask_alignment,
    int8.check_kernels,
    outputs.check_objectness_resolution,
    outputs.check_statistics,
    outputs.check_rounding_noise,
)
# These run only if OUTPUT_CHECKS found no failure, since they assume outputs that agree, and run the models again.
FOLLOW_UP_CHECKS: Sequence[Check[VerificationEvidence]] = (
    graphs.check_batch,
    graphs.check_free_size,
    graphs.check_score_ceiling,
    int8.check_common_mistakes,
    layers.check_input_independent_model,
    layers.check_head_features,
    outputs.check_best_classes,
)
# For a B that ends in NMS, these two lists take the place of those two. There are only its detections to compare.
NMS_OUTPUT_CHECKS: Sequence[Check[NmsEvidence]] = (
    outputs.check_worst_errors,
    outputs.check_detections,
    accuracy.check_map,
    outputs.check_statistics,
    nms.check_rounding,
)
NMS_FOLLOW_UP_CHECKS: Sequence[Check[NmsEvidence]] = (
    nms.check_batch,
    nms.check_free_size,
    nms.check_enough_detections,
    nms.check_scope,
)
# These always run. They can fail a B whose outputs are right, so the judge looks for no cause of their failures.
NON_OUTPUT_CHECKS: Sequence[Check[VerificationEvidence]] = (
    metadata.check_metadata,
    accuracy.check_map_at_trained_size,
    runners.check_b_is_faithful,
    runners.check_runtime_was_real,
    runners.check_precision_is_known,
)

# For `convert`, `rewrite` and `merge`: the exact rewrites, the lossy ones, and --recover.
CONVERSION_CHECKS: Sequence[Check[ConversionEvidence]] = (
    conversion.check_rewritten_layers,
    conversion.check_new_model_runs,
    outputs.check_worst_errors,
    conversion.check_whole_model_was_run,
    conversion.check_sensitivity,
)
LOSSY_CHECKS: Sequence[Check[LossyEvidence]] = (
    lossy.check_other_layers_are_kept,
    lossy.check_outputs_are_usable,
)
RECOVERY_CHECKS: Sequence[Check[RecoveryEvidence]] = (
    recovery.check_map_limit,
    recovery.check_training_helped,
    recovery.check_accuracy_is_back,
    recovery.check_no_class_is_lost,
    recovery.check_masks_are_back,
)

# For each candidate of `optimize`.
CANDIDATE_CHECKS: Sequence[Check[CandidateEvidence]] = (
    goal.check_speedup,
    goal.check_accuracy_budget,
    goal.check_single_classes,
)

_BLOCKS_ONLY = ("whole_model_not_run", "output_ignores_input")
# The word for each limitation's code. If there are several, the first in this table counts.
_WORD_FOR_LIMITATION: dict[str, VerdictWord] = {
    "nothing_to_compare": "DONE",
    "another_model": "OPTIMIZED",
    "distilled": "RECOVERED",
    "lossy_change": "CHANGED",
    "from_state_dict": "DONE",
    **dict.fromkeys(_BLOCKS_ONLY, "PASS (blocks only)"),
    "accuracy_only": "PASS (accuracy only)",
    "runtime_emulated": "PASS (emulated)",
    "detections_only": "PASS (detections only)",
    "some_classes_only": "PASS (some classes only)",
    # The sentence after the word says what these cover.
    "kept_levels_only": "PASS",
    "other_channels": "PASS",
}

_ROUNDING_MARGIN = 10  # how far apart two right fp32 runs may be, in units of one run's rounding error
_MAX_ROUNDING_EXCESS = 100  # times the tolerance. A larger error is never put down to rounding


@dataclass(frozen=True)
class Verdict:
    """The findings on one result, and what they add up to."""

    findings: Sequence[Finding] = ()

    def __add__(self, other: "Verdict") -> "Verdict":
        return Verdict([*self.findings, *other.findings])

    def with_severity(self, severity: Severity) -> list[Finding]:
        """Return the findings of one severity, in order."""
        return [finding for finding in self.findings if finding.severity == severity]

    @property
    def failed(self) -> bool:
        """Whether any check found a failure."""
        return bool(self.with_severity("failure"))

    @property
    def is_undecided(self) -> bool:
        """Whether nothing failed, but the evidence is too thin for a pass."""
        return not self.failed and bool(self.with_severity("doubt"))

    @property
    def covers_whole_model(self) -> bool:
        """Whether the whole model was compared, and not only its rewritten blocks."""
        return not any(finding.code in _BLOCKS_ONLY for finding in self.findings)

    @property
    def word(self) -> VerdictWord:
        """The word that the command prints. An undecided verdict has none: see `report.findings.require_decided`."""
        if self.is_undecided:
            raise RuntimeError("An undecided verdict has no word.")
        if self.failed:
            return "FAIL"
        if self.with_severity("shortfall"):
            return "CHANGED"
        limitations = {finding.code for finding in self.with_severity("limitation")}
        if not limitations:
            return "PASS"
        # A code that the table lacks raises here, so that it cannot pass unnoticed.
        return _WORD_FOR_LIMITATION[min(limitations, key=list(_WORD_FOR_LIMITATION).index)]


@dataclass(frozen=True)
class Judgement(Generic[Measured]):
    """A verdict on two models that were run side by side, with the evidence that it finally rests on."""

    verdict: Verdict
    evidence: Measured
    outputs_differ: bool  # one of OUTPUT_CHECKS, FOLLOW_UP_CHECKS or CONVERSION_CHECKS failed


def run_checks(checks: Iterable[Check[AnyEvidence]], evidence: AnyEvidence) -> Verdict:
    """Run each check on the evidence, and collect the findings."""
    return Verdict([finding for check in checks for finding in check(evidence)])


def judge_verification(comparison: ImageComparison) -> Judgement[VerificationEvidence]:
    """Measure two models on real images, and judge whether B is A."""
    verdict, evidence = _judge_allowing_for_rounding(comparison.measure, _judge_outputs)
    outputs_differ = verdict.failed
    if outputs_differ:
        likely_cause = _find_cause(evidence)
        if likely_cause and likely_cause.severity == "doubt":
            verdict = Verdict([likely_cause])
        elif likely_cause is None and _may_be_coarser_precision(comparison, evidence):
            verdict = Verdict([doubt("precision_unknown", failure=verdict.with_severity("failure")[0])])
        else:
            # This check is in no list, because it means something only once the outputs are known to differ.
            verdict = run_checks([metadata.check_reordered_names], evidence) + verdict
            if likely_cause:
                verdict += Verdict([likely_cause])
    return Judgement(run_checks(NON_OUTPUT_CHECKS, evidence) + verdict, evidence, outputs_differ)


def judge_runners(*models: Runner) -> Verdict:
    """Judge whether the runners compute what their models really do. That needs no comparison."""
    return run_checks([runners.check_runners], models)


def judge_accuracy(evidence: AccuracyEvidence) -> Verdict:
    """Judge two models that are meant to differ, by their mAP alone."""
    return run_checks([accuracy.check_map_gate], evidence) + Verdict([limitation("accuracy_only")])


def judge_exact_rewrites(comparison: ConversionComparison) -> Judgement[ConversionEvidence]:
    """Measure a model and its rewritten form on probe images, and judge whether they compute the same."""
    verdict, evidence = _judge_allowing_for_rounding(comparison.measure, _judge_rewritten_model)
    return Judgement(verdict, evidence, verdict.failed)


def judge_lossy_rewrites(evidence: LossyEvidence) -> Verdict:
    """Judge whether lossy rewrites changed only what they declared."""
    return run_checks(LOSSY_CHECKS, evidence)


def judge_recovery(evidence: RecoveryEvidence) -> Verdict:
    """Judge whether distillation got the accuracy back."""
    return run_checks(RECOVERY_CHECKS, evidence)


def judge_candidate(evidence: CandidateEvidence) -> Verdict:
    """Judge whether a faster model meets the goal of `optimize`."""
    return run_checks(CANDIDATE_CHECKS, evidence) + Verdict([limitation("another_model")])


def judge_failed_search(speedup: float | None, max_drop: float | None) -> Verdict:
    """Return the verdict on a search in which no candidate met this goal."""
    return Verdict([failure("goal_not_met", speedup=speedup, max_drop=max_drop)])


def judge_conversion(scope: ConversionScope, measured: Verdict, repo_verdict: Verdict | None = None) -> Verdict:
    """Combine the verdicts on the parts of one conversion.

    `measured` is from running the models in this process, and `repo_verdict` from running the new one in the user's own
    code. If either ran the whole model, that is enough for a plain PASS.
    """
    verdict = measured + (repo_verdict or Verdict())
    if repo_verdict and (repo_verdict.covers_whole_model or measured.covers_whole_model):
        verdict = Verdict([finding for finding in verdict.findings if finding.code not in _BLOCKS_ONLY])
    return verdict + run_checks([conversion.check_scope], scope)


def _judge_outputs(evidence: VerificationEvidence) -> Verdict:
    if isinstance(evidence, NmsEvidence):
        verdict = run_checks(NMS_OUTPUT_CHECKS, evidence)
        return verdict if verdict.failed else verdict + run_checks(NMS_FOLLOW_UP_CHECKS, evidence)
    verdict = run_checks(OUTPUT_CHECKS, evidence)
    return verdict if verdict.failed else verdict + run_checks(FOLLOW_UP_CHECKS, evidence)


def _judge_rewritten_model(evidence: ConversionEvidence) -> Verdict:
    return run_checks(CONVERSION_CHECKS, evidence)


def _find_cause(evidence: VerificationEvidence) -> Finding | None:
    """Return the likely cause of outputs that differ. It is a doubt if that may be what the user meant."""
    if isinstance(evidence, NmsEvidence) and (other_settings := nms.find_other_settings(evidence)):
        return other_settings
    differing = evidence.layers_over_tolerance(evidence.layer_errors(outputs_differ=True))
    first_layer = differing[0] if differing else None
    found = (
        diagnose(evidence.pair, evidence.inputs[0], evidence.profile.precision, first_layer) or evidence.int8_mistake
    )
    if found is None and evidence.changed_kernel:
        return cause("kernel_differs", remedy=None, **evidence.changed_kernel._asdict())
    return found


def _may_be_coarser_precision(comparison: ImageComparison, evidence: VerificationEvidence) -> bool:
    """Return whether a B of unknown precision, which fails as fp32, may be right and quantised.

    Quantisation adds error to every kind of output. So B is faulty if any output meets fp32's tolerance, or if B fails
    INT8's limits too.
    """
    if not evidence.pair.b.runner.is_precision_assumed or any(measure.passed for _, measure in evidence.measures()):
        return False
    return not _judge_outputs(comparison.measure(precision="int8")).failed


def _judge_allowing_for_rounding(
    measure: Callable[[torch.dtype], Measured], judge: Callable[[Measured], Verdict]
) -> tuple[Verdict, Measured]:
    """Measure in fp32 and judge. Then try again if the model's own rounding explains a failure.

    A model, above all an untrained one, can amplify fp32 rounding past the tolerances, and would fail against itself on
    another processor. It is then measured again in fp64, at the same tolerances. Where one side has no fp64, as with
    ONNX, that rounding sets the tolerances instead.
    """
    evidence = measure(torch.float32)
    verdict = judge(evidence)
    rounding = _rounding_that_explains(evidence) if verdict.failed else {}
    if not rounding:
        return verdict, evidence

    assert evidence.pair
    if all(runs_in_fp64(model, evidence.inputs[0]) for model in (evidence.pair.a, evidence.pair.b)):
        evidence = measure(torch.float64)
        remark = note("compared_in_fp64", rounding=rounding)
    else:
        evidence = copy.copy(evidence)
        raised = {name: _ROUNDING_MARGIN * error for name, error in rounding.items()}
        evidence.profile = replace(evidence.profile, raised=raised)
        remark = note("tolerances_raised", rounding=rounding, factor=_ROUNDING_MARGIN)
    return judge(evidence) + Verdict([remark]), evidence


def _deciding_layers(evidence: Evidence) -> list[LayerDifference]:
    """Return the layers whose errors count toward the verdict. An exported graph's usually only locate a failure."""
    if isinstance(evidence, ConversionEvidence):
        return evidence.layers
    assert isinstance(evidence, VerificationEvidence)
    if evidence.are_torch_models or evidence.is_input_independent:
        return evidence.layer_errors(outputs_differ=True)
    return []


def _rounding_that_explains(evidence: Evidence) -> dict[str, float]:
    """Return the model's own fp32 rounding error for each output that fails, if that explains all of them."""
    pair = evidence.pair
    profile = evidence.profile
    has_user_tolerance = profile.user.box_tolerance is not None or profile.user.score_tolerance is not None
    if pair is None or profile.precision != "fp32" or has_user_tolerance:
        return {}

    errors = [(measure.name, measure.worst, measure.tolerance) for _, measure in evidence.measures()]
    errors += [(LAYERS, layer.error, profile.layer_tolerance) for layer in _deciding_layers(evidence)]
    failing = [(name, error, limit) for name, error, limit in errors if limit is not None and not error <= limit]
    if not failing or not all(error < _MAX_ROUNDING_EXCESS * limit for _, error, limit in failing):
        return {}

    torch_model = pair.b if pair.b.runner.network and not pair.a.runner.network else pair.a
    rounding = measure_rounding_errors(torch_model, evidence.inputs)
    if not all(error <= _ROUNDING_MARGIN * rounding.get(name, 0) < math.inf for name, error, _ in failing):
        return {}
    return {name: rounding[name] for name, _, _ in failing}
