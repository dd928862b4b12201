"""The check of the layers of two models whose outputs agree, and which may be built differently."""

from collections.abc import Iterator

from yolosurgery.parity.evidence import VerificationEvidence
from yolosurgery.parity.findings import doubt, failure, note
from yolosurgery.results import Finding


def check_input_independent_model(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Let the layers decide if A's output barely depends on the image, since agreeing with it then proves nothing."""
    if not evidence.is_input_independent:
        return
    layers = evidence.layer_errors(outputs_differ=False)
    if not layers:
        yield doubt("input_independent")
    elif evidence.layers_over_tolerance(layers):
        yield failure("input_independent_layers_differ")
    else:
        yield note("input_independent_layers_agree")


def check_head_features(evidence: VerificationEvidence) -> Iterator[Finding]:
    """Fail if the feature maps that the head reads differ. A difference that ends before them is only a note."""
    if evidence.is_input_independent or evidence.profile.precision == "int8":
        return  # other checks judge those layers
    differing = evidence.layers_over_tolerance(evidence.layer_errors(outputs_differ=False))
    if not differing:
        return
    network = evidence.pair.a.runner.network
    head_inputs = network.sources(len(network.layers) - 1) if network and network.is_wired else []
    if any(layer.layer in head_inputs for layer in differing):
        yield failure("head_features_differ")
    else:
        yield note("layer_differs_locally", layer=differing[0].layer)
