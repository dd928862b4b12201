"""Having a finished job judged, and writing the verdict and the figures into its report."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from yolosurgery.data import probes
from yolosurgery.graph import cost
from yolosurgery.model.weights import Weights
from yolosurgery.parity import lossy
from yolosurgery.parity.conversion import ConversionComparison
from yolosurgery.parity.evidence import ConversionScope, LossyEvidence
from yolosurgery.parity.judge import Verdict, judge_conversion, judge_exact_rewrites, judge_lossy_rewrites
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.parity.metrics.detections import DetectionSummary
from yolosurgery.parity.metrics.errors import Tolerances
from yolosurgery.pipeline import preflight
from yolosurgery.pipeline.job import Job
from yolosurgery.report.findings import first_sentence, require_decided
from yolosurgery.results import Change, Conversion, Cost, FileInfo, LayerDifference, Measure, Parity, Recovery

_ONLY_LOSSY = (
    "A lossy result is not meant to equal the original. Its other layers, its weights and its wiring were checked."
)


class JudgedParity(NamedTuple):
    """One comparison: its figures for the report, and its verdict."""

    parity: Parity
    verdict: Verdict


class JudgedRecovery(NamedTuple):
    """A recovery: its figures for the report, its verdict, and what the page and the notes show of it."""

    recovery: Recovery
    verdict: Verdict
    detections: DetectionSummary
    notes: Sequence[str]


@dataclass
class JudgedParts:
    """Each part of a conversion that has been judged so far. A part is None if it does not apply."""

    rewrites: JudgedParity | None = None
    lossy_difference: list[Measure] = field(default_factory=list)
    recovery: JudgedRecovery | None = None
    in_repo: JudgedParity | None = None

    @property
    def failed(self) -> bool:
        """Whether any part has failed, so that later ones need not be measured."""
        return any(part and part.verdict.failed for part in (self.rewrites, self.recovery, self.in_repo))


def parity_without_figures(verdict: Verdict, limitation: str | None = None) -> JudgedParity:
    """Return the report's entry for a verdict that rests on no comparison of outputs."""
    parity = Parity(
        passed=not verdict.failed,
        failure=first_sentence(verdict, "failure"),
        whole_model=False,
        limitation=limitation,
        inputs="",
        precision="fp32",
        outputs=[],
        layers=[],
        layer_tolerance=0,
    )
    return JudgedParity(parity, verdict)


def judge_parity(comparisons: Sequence[ConversionComparison], opening: str = "No verdict.") -> JudgedParity:
    """Judge a model, and its EMA if there is one, as one entry. Raises UndecidedError, which starts with `opening`."""
    judgements = [judge_exact_rewrites(comparison) for comparison in comparisons]
    verdict = sum((judgement.verdict for judgement in judgements), Verdict())
    require_decided(verdict, opening)

    evidences = [judgement.evidence for judgement in judgements]
    worst_layers: dict[int, LayerDifference] = {}
    for evidence in evidences:
        for layer in evidence.layers:
            if layer.layer not in worst_layers or layer.error >= worst_layers[layer.layer].error:
                worst_layers[layer.layer] = layer
    parity = Parity(
        passed=not verdict.failed,
        failure=first_sentence(verdict, "failure"),
        whole_model=verdict.covers_whole_model and not any(evidence.crash for evidence in evidences),
        limitation=first_sentence(verdict, "limitation"),
        inputs=probes.describe(evidences[0].inputs),
        precision="fp64" if any(evidence.dtype == torch.float64 for evidence in evidences) else "fp32",
        outputs=[
            replace(measure, subject=evidence.subject)
            for evidence in evidences
            for measure in evidence.reported_measures()
        ],
        layers=[worst_layers[number] for number in sorted(worst_layers)],
        layer_tolerance=evidences[0].profile.layer_tolerance or 0,
    )
    return JudgedParity(parity, verdict)


def compare_weights(old: Weights, new: Weights, mapping: LayerMapping) -> JudgedParity:
    """Judge whether two models, and their EMAs, compute the same."""
    both = zip(old.labelled.items(), new, strict=True)
    return judge_parity([ConversionComparison.of(before, after, mapping, subject) for (subject, before), after in both])


def judge_rewrites(job: Job, delivered: Weights) -> JudgedParts:
    """Judge the exact and the lossy rewrites, on the models as they will be delivered."""
    if job.is_from_state_dict and not job.changes:
        return JudgedParts()
    if job.to_baseline is None:
        parts = JudgedParts(compare_weights(job.baseline, delivered, job.from_baseline))
    else:
        parts = _judge_lossy_job(job, job.to_baseline, delivered)
    if parts.failed:
        preflight.check_original_is_finite(job.original)
    return parts


def _judge_lossy_job(job: Job, to_baseline: LayerMapping, delivered: Weights) -> JudgedParts:
    """Hold any exact rewrites against the baseline, and the lossy ones against the original.

    Nothing is compared with its own copy. So after lossy rewrites alone, the delivered model meets only the original.
    """
    if job.release or any(change.exact for change in job.changes):
        parity, verdict = compare_weights(job.baseline, delivered, job.from_baseline)
        after_lossy = job.unrecovered or job.baseline
    else:
        parity, verdict = parity_without_figures(Verdict(), _ONLY_LOSSY)
        after_lossy = job.unrecovered or delivered
    if verdict.failed:
        return JudgedParts(JudgedParity(parity, verdict))

    keeps_weights = not (job.options.cfg or job.options.lossy_rewrites)
    if damaged := lossy.find_damaged_layer(job.original, after_lossy, to_baseline, keeps_weights):
        evidence = LossyEvidence(damaged)
    else:
        overall = LayerMapping(job.draft.layer_origins, to_baseline.numbers, job.draft.interface)
        evidence = lossy.measure_output_change(job.original.predicting, delivered.predicting, overall)
    verdict += judge_lossy_rewrites(evidence)
    parity = replace(parity, passed=not verdict.failed, failure=first_sentence(verdict, "failure"))
    return JudgedParts(JudgedParity(parity, verdict), evidence.errors.measures(Tolerances()))


def build_report(job: Job, parts: JudgedParts, source: FileInfo | None) -> Conversion:
    """Combine the parts' verdicts, and return the report. Its `output` is for the caller to fill in."""
    scope = ConversionScope(
        is_compared=parts.rewrites is not None,
        is_lossy=job.to_baseline is not None,
        is_recovered=parts.recovery is not None,
        is_from_state_dict=job.is_from_state_dict,
        drops_levels="--strides" in job.applied,
        channels=job.options.channels if "--channels" in job.applied else None,
    )
    measured = sum((part.verdict for part in (parts.rewrites, parts.recovery) if part), Verdict())
    # A model that was live has been measured in the repo's code already, and that one comparison fills both entries.
    in_repo = parts.in_repo.verdict if parts.in_repo and parts.in_repo is not parts.rewrites else None
    verdict = judge_conversion(scope, measured, in_repo)
    require_decided(verdict)

    network = job.draft.weights.trained
    is_sound = parts.rewrites is None or not parts.rewrites.verdict.failed
    costs = cost.compute_layer_costs(network, with_shapes=is_sound)  # a wrong model's layers may not fit together
    if parts.recovery:
        job = job.with_notes(*parts.recovery.notes)
    return Conversion(
        verdict=verdict.word,
        findings=list(verdict.findings),
        source=source,
        output=None,
        changes=[_with_costs(change, job, costs) for change in job.changes],
        notes=list(job.notes),
        unknown_blocks=network.describe_non_stock(job.draft.layer_labels),
        cost_before=cost.sum_costs(job.original_costs),
        cost_after=cost.sum_costs(costs),
        parity=parts.rewrites.parity if parts.rewrites else None,
        lossy_difference=parts.lossy_difference,
        repo_parity=parts.in_repo.parity if parts.in_repo else None,
        widths=list(job.widths),
        recovery=parts.recovery.recovery if parts.recovery else None,
        layer_map=job.draft.layer_map(len(job.original_costs)),
        transfer=job.transfer,
    )


def _with_costs(change: Change, job: Job, new_costs: Sequence[Cost]) -> Change:
    before = [job.original_costs[number] for number in change.layers]
    after = [each for each, number in zip(new_costs, job.draft.input_numbers, strict=True) if number in change.layers]
    return replace(change, cost_before=cost.sum_costs(before), cost_after=cost.sum_costs(after))
