"""OUT.json: what a program needs to feed a graph and to decode its outputs."""

import json
from collections.abc import Mapping

from yolosurgery.deploy.form import GraphForm
from yolosurgery.deploy.onnx_writer import decoding_facts
from yolosurgery.model.network import Network
from yolosurgery.results import FORMAT_VERSION

Shapes = Mapping[str, list[int | str]]


def sidecar_text(network: Network, form: GraphForm, inputs: Shapes, outputs: Shapes) -> str:
    content = {"format_version": FORMAT_VERSION, "names": network.names, **decoding_facts(network, form)}
    content |= {"values": form.values(network.head), "input": list(form.pixels.words)}
    return json.dumps({**content, "inputs": inputs, "outputs": outputs}, indent=2) + "\n"
