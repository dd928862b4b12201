"""A conversion checked again in the user's own code, which knows the blocks that we do not."""

from collections.abc import Callable

from torch import Tensor

from yolosurgery.nn.blocks import Block
from yolosurgery.nn.network import layer_name
from yolosurgery.parity import probes
from yolosurgery.parity.conversion import LAYER_TOLERANCE, Correspondence, probes_for
from yolosurgery.parity.running import Trace
from yolosurgery.parity.tensors import FAINT, FP32, Tally, describe_excess, relative_error, tells_apart
from yolosurgery.results import LayerError, Parity


def check(
    network: Block, expected: list[Trace], run_new: Callable[[Tensor], Trace], relation: Correspondence
) -> Parity:
    """`expected` holds the traces of `network`, the model before its exact rewrites, on its probes."""
    tally, inputs = Tally(), probes_for(network)
    errors: dict[int, LayerError] = {}
    for old, batch in zip(expected, inputs, strict=True):
        new = run_new(batch)
        tally.add(old.prediction.keeping(relation.kept_classes), new.prediction)
        for span in relation.spans:
            if span.old[-1] in old.layers and span.new[-1] in new.layers:
                error = relative_error(old.layers[span.old[-1]], new.layers[span.new[-1]], FAINT)
                if span.new[-1] not in errors or error > errors[span.new[-1]].error:
                    name = layer_name(network.model[span.old.start])
                    number = relation.numbers[span.old.start]
                    errors[span.new[-1]] = LayerError(number, span.new[-1], name, error, span.rewritten)
    measures = [measure for measure in tally.measures(FP32) if measure.name != "confident boxes"]
    failures = [
        f"In your repo's code, the first layer that differs is layer {layer.layer} ({layer.name}), by "
        f"{layer.error:.2g} of its largest value. The repo's {layer.name} does not compute what the stock one does."
        for layer in errors.values()
        if layer.error > LAYER_TOLERANCE
    ] + [f"In your repo's code, the {describe_excess(measure)}." for measure in measures if not measure.passed]
    is_alive = any(tells_apart(trace.prediction.image(0), trace.prediction.image(1)) for trace in expected)
    limitation = None if is_alive else "The model's output barely depends on its input, so it proves nothing."
    failure = next(iter(failures), None)
    described = probes.describe(inputs)
    return Parity(
        not failures, failure, is_alive, limitation, described, "fp32", measures, list(errors.values()), LAYER_TOLERANCE
    )
