"""A real conversion that needs no download: a seeded, untrained model from a shipped yaml."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yolosurgery.checkpoint.checkpoint import save
from yolosurgery.commands.convert import convert
from yolosurgery.model.network import Network
from yolosurgery.nn.torch_layers import batch_norms_in
from yolosurgery.parity.conversion import probes_for
from yolosurgery.results import Conversion
from yolosurgery.yamls import build


def model_yamls() -> Path:
    """Return the folder of ready yamls: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "model_yamls" if (package / "model_yamls").is_dir() else package.parent / "model_yamls"


def seed_weights(network: Network, seed: int = 0) -> Network:
    """Fill a model with random weights, and give each BatchNorm the statistics of its real input.

    With torch's default statistics the signal fades layer by layer, and any two models would agree.
    """
    generator = torch.Generator().manual_seed(seed)

    def calibrate(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        norm.running_var, norm.running_mean = torch.var_mean(inputs[0], (0, 2, 3))
        # The floor keeps a nearly constant channel from amplifying rounding errors.
        norm.running_var += norm.running_var.mean() / 4

    batch_norms = batch_norms_in(network.root)
    with torch.no_grad():
        for parameter in network.root.parameters():
            deviation = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2
            parameter.normal_(0, deviation, generator=generator)
        for norm in batch_norms:
            norm.weight.uniform_(0.4, 0.9, generator=generator)
            norm.bias.add_(0.5)
        batch = probes_for(network)[0]
        hooks = [norm.register_forward_pre_hook(calibrate) for norm in batch_norms]
        network.root.eval()(batch)
    for hook in hooks:
        hook.remove()
    return network


def demo() -> Conversion:
    """Convert a seeded yolov5n with four rewrites, in a temporary folder."""
    network = seed_weights(build.read(model_yamls() / "yolov5n_focus.yaml"))
    with tempfile.TemporaryDirectory(prefix="yolosurgery-") as folder:
        old = Path(folder, "old.pt")
        new = Path(folder, "new.pt")
        save({"epoch": -1, "model": network.root.half(), "optimizer": None}, old)
        result = convert(old, new, stem="conv", spp="pool3", c3="full", layers=2, add_classes="drone")
    source, output = (info and replace(info, path=Path(info.path).name) for info in (result.source, result.output))
    note = (
        "This demo's model is an untrained yolov5n with seeded weights, and its files were temporary. The command was: "
        "yolosurgery convert old.pt new.pt --stem conv --spp pool3 --c3 full --layers 2 --add-classes drone"
    )
    return replace(result, source=source, output=output, notes=[*result.notes, note])
