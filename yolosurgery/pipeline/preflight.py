"""The refusals of a model that cannot serve as a reference. Each command has one function here.

Two defects matter to all of them. Weights with NaN or infinity are no reference for anything. And a fork's Focus may
stack its pixel phases in another order than stock's. Both sides of a comparison would run our Focus, so that a wrong
model would pass.
"""

from yolosurgery.backends.open_model import OpenedModel
from yolosurgery.errors import InputError, RequestError, YolosurgeryError
from yolosurgery.flags import flag
from yolosurgery.model.focus_order import check_live_focus_order, find_focus_order_problem
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import layer_name
from yolosurgery.nn.convs import Focus
from yolosurgery.options import RewriteOptions
from yolosurgery.parity.evidence import VerificationEvidence
from yolosurgery.pipeline.job import Job


def _require_finite(
    network: Network,
    name: str,
    advice: str = "Use an earlier epoch",
    error: type[YolosurgeryError] = InputError,
    in_buffers: bool = True,
) -> None:
    """Refuse a model that holds NaN or infinity: in its parameters, or with `in_buffers` in any tensor."""
    parameters = dict(network.root.named_parameters())
    for tensor in network.non_finite_tensors():
        if in_buffers or tensor in parameters:
            raise error(f"{name}: its {tensor} holds NaN or infinity, so nothing can be checked against it. {advice}.")


def _require_known_focus_order(
    network: Network, name: str, advice: str, error: type[YolosurgeryError] = RequestError
) -> None:
    """Refuse a file whose Focus may not be stock's."""
    if doubt := find_focus_order_problem(network):
        raise error(f"{name}: {doubt} {advice}.")


def check_original_is_finite(original: Weights) -> None:
    """Refuse to convert a model or an EMA with NaN or infinity.

    An infinite BatchNorm variance can be harmless. So a conversion asks only before it computes with the weights, and
    after a failure.
    """
    if original.non_ema and not original.predicting.non_finite_tensors():
        _require_finite(
            original.non_ema, "The model", f"Pass {flag('--strip', True)} to keep only its EMA, which is sound"
        )
    for subject, network in original.labelled.items():
        _require_finite(network, f"The {subject}")


def _depends_on_focus_order(job: Job) -> bool:
    def focus_count(network: Network) -> int:
        return list(map(layer_name, network.layers)).count(Focus.name)

    if job.options.target or job.applied & {"--stem", "--channels"}:
        return True
    return bool(job.options.cfg) and focus_count(job.original.predicting) != focus_count(job.draft.weights.trained)


def check_conversion(job: Job, has_repo: bool) -> Job:
    """Refuse a finished job that relies on a Focus order which is in doubt, or add a note if --repo settles it."""
    if not _depends_on_focus_order(job):
        return job
    network = job.original.predicting
    if not has_repo:
        advice = (
            f"Rewritten as stock's, it could give a wrong model that still passes the check. {network.run_advice}. "
            f"{flag('--strip', True)} alone saves it as it is"
        )
        _require_known_focus_order(network, "The model", advice)
        return job

    check_live_focus_order(network)
    if job.options.target or job.to_baseline:  # with these, --python never runs the original
        advice = f"First convert with only {flag('--stem', 'conv')} and {flag('--repo')}; then convert the result"
        _require_known_focus_order(network, "The model", advice)
    elif doubt := find_focus_order_problem(network):
        return job.with_notes(f"{doubt} The verdict holds only if --repo is the code that trained it.")
    return job


def check_classes_can_be_stored(network: Network, options: RewriteOptions) -> None:
    """Refuse, before any training, a rewrite that would put a class of ours into a file for ultralytics."""
    if options.target:
        is_for_ultralytics = options.target == "ultralytics"
    else:
        is_for_ultralytics = network.is_ultralytics_model or network.head.is_for_ultralytics
    if is_for_ultralytics and options.c3 == "full-fresh":
        raise RequestError(
            f"{flag('--c3', 'full-fresh')} uses a block of yolosurgery's, and ultralytics would run `pip install "
            f"yolosurgery` on any machine that opens the file without it. {flag('--c3', 'full')} makes full "
            "bottlenecks of ultralytics' own blocks."
        )


def runs_without_repo(network: Network) -> bool:
    """Return whether our own code can be trusted to run a file's model."""
    return network.can_run and not find_focus_order_problem(network)


def check_teacher(network: Network) -> None:
    """Refuse an original that --recover cannot distil from."""
    recover = flag("--recover")
    if not network.can_run:
        raise RequestError(
            f"{recover} has to run the model, and cannot run {network.describe_non_stock()[0]}. {network.run_advice}."
        )
    _require_known_focus_order(network, "The model", f"{recover} would copy the wrong model. {network.run_advice}")
    if network.head.task == "unknown":
        raise RequestError(
            f"{recover} needs a head that gives YOLOv5's maps and rows, or classes. Use {flag('--allow-lossy', True)} "
            "instead."
        )
    if network.channels not in (1, 3):
        raise RequestError(f"{recover} reads colour or gray photos, and this model takes {network.channels} channels.")
    _require_finite(network, "The model")


def check_export(model: OpenedModel, has_repo: bool) -> None:
    """Refuse a model that cannot be exported. NaN that comes from a buffer is left to the verification."""
    model.require_runnable()
    network = model.network
    if has_repo:
        check_live_focus_order(network)
    _require_known_focus_order(network, model.name, network.run_advice, InputError)
    if network.head.task == "unknown" and not network.describe_non_stock():
        raise RequestError(
            f"{model.name} does not end in a Detect, Segment or Classify layer, so it has no standard outputs."
        )
    _require_finite(network, model.name, in_buffers=False)


def check_merge_source(model: OpenedModel) -> None:
    """Refuse a model that cannot become part of a merged stock detector."""
    network = model.network
    head = network.head
    refused = f"{model.name} cannot be merged"
    unknown = network.describe_non_stock()
    if unknown and not network.is_ultralytics_model:
        raise RequestError(
            f"{refused}: it has {unknown[0]}, and the result is a stock model. If its blocks are only renamed, first "
            f"convert it with {flag('--target', 'v7.0')} and {flag('--repo')}."
        )
    _require_known_focus_order(network, refused, f"First convert it with {flag('--stem', 'conv')} and {flag('--repo')}")
    if head.task != "detect" or not head.is_anchored:
        raise RequestError(
            f"{refused}: it does not end in YOLOv5's Detect, and one Detect cannot do the work of its head. Run it on "
            "its own."
        )
    if len(set(head.strides)) < head.levels:
        raise RequestError(
            f"{refused}: two of its levels have the same stride. Merge the models that it was made from."
        )
    if head.classes != 1 and len(network.names) != head.classes:
        raise RequestError(
            f"{refused}: it lists {len(network.names)} names for {head.classes} classes. Set its `names`, and save it "
            "again."
        )
    _require_finite(network, refused, error=RequestError)


def check_reference(evidence: VerificationEvidence) -> None:
    """Refuse an A whose outputs hold NaN or infinity, once a verification has failed. It says nothing about B."""
    reference = evidence.pair.a
    if reference(evidence.inputs[0]).is_finite():
        return
    name = reference.runner.info.path
    if reference.runner.network:
        _require_finite(reference.runner.network, name)
    raise InputError(
        f"{name}: its outputs hold NaN or infinity, so it cannot serve as the reference. Use an earlier epoch."
    )
