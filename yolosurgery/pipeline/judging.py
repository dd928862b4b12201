"""The measurement of a finished job, and its report."""

from dataclasses import replace

from yolosurgery.errors import InputError, ParityError, RequestError
from yolosurgery.flags import flag
from yolosurgery.graph import cost
from yolosurgery.model.focus_order import check_code_trained_it, focus_order_doubt
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import layer_name
from yolosurgery.nn.convs import Focus
from yolosurgery.parity import conversion, lossy
from yolosurgery.parity.layer_mapping import LayerMapping
from yolosurgery.parity.metrics.detections import Samples
from yolosurgery.pipeline.job import Job
from yolosurgery.results import Conversion, FileInfo, Measure, Parity


def _foci(network: Network) -> int:
    return list(map(layer_name, network.layers)).count(Focus.name)


def sure_of_focus_order(job: Job, in_own_code: bool) -> Job:
    """Our check runs stock's Focus on both sides, so it cannot see that a fork's is another."""
    restacks = job.options.target or any(change.option.startswith(("--stem", "--channels")) for change in job.changes)
    restacks = restacks or (
        bool(job.options.cfg) and _foci(job.original.predicting) != _foci(job.draft.weights.trained)
    )
    if restacks and in_own_code:
        check_code_trained_it(job.original.predicting)
    doubt = focus_order_doubt(job.original.predicting) if restacks else None
    if doubt and in_own_code and (job.options.target or job.to_baseline):
        # With these, --python never runs OLD.
        raise RequestError(
            f"{doubt} First convert with only {flag('--stem', 'conv')} and {flag('--repo')}; then convert the result."
        )
    if doubt and not in_own_code:
        raise RequestError(
            f"{doubt} Rewritten as stock's, it could give a wrong model that still passes the check. "
            f"{job.original.predicting.way_to_run}. {flag('--strip', True)} alone saves it as it is."
        )
    return job.noting(f"{doubt} The verdict holds only if --repo is the code that trained it.") if doubt else job


def check_is_finite(original: Weights) -> None:
    """Refuse an original with NaN or infinity. It is unusable input, so a comparison with it is no verdict."""
    for subject, network in original.labelled.items():
        if broken := network.broken_tensors():
            is_ema_sound = subject == "model" and original.ema and not original.ema.broken_tensors()
            advice = "Pass --strip to keep only its EMA, which is sound" if is_ema_sound else "Use an earlier epoch"
            raise InputError(f"The {subject}'s {broken[0]} holds NaN or infinity, so nothing can be checked. {advice}.")


def _measured(job: Job, results: Weights) -> tuple[Parity, list[Measure]]:
    """Nothing is compared with its own copy: after lossy rewrites alone, the result meets only the original."""
    if job.to_baseline is None:
        return conversion.check(job.baseline, results, job.from_baseline), []
    has_more = job.release or any(change.exact for change in job.changes)
    parity = conversion.check(job.baseline, results, job.from_baseline) if has_more else lossy.NOTHING_TO_EQUAL
    as_rewritten = job.recovered.untaught if job.recovered else job.baseline if has_more else results
    keeps_values = not (job.options.cfg or job.options.lossy_rewrites)
    failure = parity.failure or lossy.first_harm(job.original, as_rewritten, job.to_baseline, keeps_values)
    moved: list[Measure] = []
    if not failure:
        overall = LayerMapping(job.draft.places, job.to_baseline.numbers, job.draft.interface)
        moved, failure = lossy.difference(job.original.predicting, results.predicting, overall)
    return replace(parity, passed=failure is None, failure=failure), moved


def judged(job: Job, results: Weights | None, source: FileInfo | None) -> Conversion:
    """Measures `results`, the models as they will be delivered. A yaml has none."""
    has_original = not job.is_of_state_dict or job.changes
    parity, moved = _measured(job, results) if results and has_original else (None, [])
    network, passed = job.draft.weights.trained, parity is None or parity.passed
    if not passed:
        check_is_finite(job.original)
    costs = cost.layer_costs(network, with_shapes=passed)  # a wrong model's layers may not fit together
    changes = [
        replace(
            change,
            cost_before=cost.total([job.costs_before[number] for number in change.layers]),
            cost_after=cost.total([c for c, n in zip(costs, job.draft.numbers, strict=True) if n in change.layers]),
        )
        for change in job.changes
    ]
    totals = cost.total(job.costs_before), cost.total(costs)
    return Conversion(
        passed,
        source,
        None,
        changes,
        list(job.notes),
        network.unknown_parts(job.draft.labels),
        *totals,
        parity,
        moved,
        widths=list(job.widths),
        layer_map=job.draft.layer_map(len(job.costs_before)),
        transfer=job.transfer,
    )


def with_recovery(report: Conversion, job: Job, results: Weights) -> tuple[Conversion, Samples | None]:
    if not (job.recovered and report.passed):
        return report, None
    tutor = job.recovered.tutor
    recovery, samples = tutor.report(job.recovered.course, results.predicting, job.draft.interface.kept[1])
    notes = list(dict.fromkeys([*report.notes, *tutor.notes]))
    return replace(report, passed=recovery.failure is None, recovery=recovery, notes=notes), samples


def judged_live(job: Job) -> Conversion:
    job = sure_of_focus_order(job, in_own_code=False)  # only a model from `load` can be in doubt
    report, _ = with_recovery(judged(job, job.draft.weights, None), job, job.draft.weights)
    if not report.passed:
        raise ParityError(f"{report.failure} The model is unchanged.", report)
    return report
