"""Measuring a lossy rewrite against the original: whether it kept the other layers, and how far the outputs moved."""

from yolosurgery.backends.torch_runner import TorchRunner
from yolosurgery.errors import RunError
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import layer_name
from yolosurgery.parity.conversion import probes_for_both
from yolosurgery.parity.evidence import DamagedLayer, LayerProblem, LossyEvidence
from yolosurgery.parity.layer_mapping import LayerMapping, adapt_input


def find_damaged_layer(old: Weights, new: Weights, mapping: LayerMapping, keeps_weights: bool) -> DamagedLayer | None:
    """Return the first layer that changed more than the rewrites declared.

    With `keeps_weights`, a rewritten layer that has the same tensors as before must also have the same values.
    """
    for (subject, a), b in zip(old.labelled.items(), new, strict=True):
        problems = [(span, LayerProblem("changed")) for span in mapping.find_changed(a, b)]
        if keeps_weights:
            problems += [(span, LayerProblem("other_weights")) for span in mapping.find_reweighted(a, b)]
        problems += [(span, LayerProblem("miswired")) for span in mapping.find_miswired(a, b)]
        if problems:
            span, problem = problems[0]
            return DamagedLayer(subject, span.old.start, layer_name(a.layers[span.old.start]), problem)
    return None


def measure_output_change(old: Network, new: Network, mapping: LayerMapping) -> LossyEvidence:
    """Run both models on the probes. The evidence is empty if the original cannot be run."""
    evidence = LossyEvidence()
    if not old.can_run:
        return evidence
    old_runner = adapt_input(TorchRunner.named("The model", old), mapping.interface)
    new_runner = TorchRunner.named("The rewritten model", new)
    for images in probes_for_both(old, new, mapping):
        try:
            old_output = old_runner.run(images)
        except RunError:
            return LossyEvidence()
        try:
            new_output = new_runner.run(images)
        except RunError as error:
            return LossyEvidence(crash=str(error))
        pair = mapping.match_outputs(old_runner, new_runner, images, (old_output, new_output))
        evidence.errors.add(pair.a.decode(old_output, images), pair.b.decode(new_output, images))
    return evidence
