"""What can be said of a lossy rewrite, against the original: that it kept the rest, and how far the outputs moved."""

from collections.abc import Iterator

from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.checkpoint.equality import first_difference
from yolosurgery.errors import RunError
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import layer_name
from yolosurgery.parity.conversion import probes_between
from yolosurgery.parity.fed import fed
from yolosurgery.parity.layer_mapping import LayerMapping, Span
from yolosurgery.parity.metrics.errors import ErrorAccumulator, Tolerances
from yolosurgery.results import Measure, Parity

_CHECKED = "A lossy result has nothing to equal. Its other layers, its weights and its wiring are the original's."
NOTHING_TO_EQUAL = Parity(True, None, False, _CHECKED, "", "fp32", [], [], 0)


def _other_weights(old: Network, new: Network, relation: LayerMapping) -> Iterator[tuple[Span, str]]:
    """A layer that keeps all of its tensors, as under --act, must keep their values."""
    for span in relation.spans:
        a, b = old.layers[span.old.start].state_dict(), new.layers[span.new.start].state_dict()
        keeps_them = {name: t.shape for name, t in a.items()} == {name: t.shape for name, t in b.items()}
        if keeps_them and span.is_comparable and first_difference(a, b) is not None:
            yield span, "has other weights than before"


def first_harm(old: Weights, new: Weights, relation: LayerMapping, keeps_values: bool) -> str | None:
    """A sentence on the first layer that lost more than the rewrites say."""
    for (subject, a), b in zip(old.labelled.items(), new, strict=True):
        reweighted = _other_weights(a, b, relation) if keeps_values else ()
        for span, remark in [*relation.not_carried(a, b), *reweighted, *relation.miswired(a, b)]:
            return f"Layer {span.old.start} ({layer_name(a.layers[span.old.start])}) of the {subject} {remark}."
    return None


def difference(old: Network, new: Network, relation: LayerMapping) -> tuple[list[Measure], str | None]:
    """Empty if the original cannot be run. Also gives a failure, if the new model's outputs are of no use."""
    a, b = fed(TorchRunner.named("The model", old), relation.interface), TorchRunner.named("The rewritten model", new)
    tally = ErrorAccumulator()
    for images in probes_between(old, new, relation) if old.can_run else ():
        outputs = []
        try:
            outputs += [a.run(images)]
            outputs += [b.run(images)]
        except RunError as error:
            return [], str(error) if outputs else None
        pair = relation.pair(a, b, images, outputs)
        tally.add(pair.a.read(outputs[0], images), pair.b.read(outputs[1], images))
    measures = tally.measures(Tolerances(None, None, None, None))
    return measures, next((f"The {tally.describe_excess(m)}." for m in measures if not m.passed), None)
