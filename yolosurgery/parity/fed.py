"""Running an original on the images of a rewritten model that takes other channels."""

from dataclasses import replace

import torch
from torch import Tensor

from yolosurgery.backends.runner import Output, Runner
from yolosurgery.graph.interface import Interface


class _Fed(Runner):
    def __init__(self, original: Runner, interface: Interface) -> None:
        self._original, self._interface = original, interface
        assert interface.mixing is not None
        self.info, self.network = original.info, original.network
        self.metadata = replace(original.metadata, channels=interface.mixing.shape[1])

    def run(self, images: Tensor, with_layers: bool = False) -> Output:
        return self._original.run(self._interface.old_images(images), with_layers)

    def with_dtype(self, dtype: torch.dtype) -> Runner | None:
        other = self._original.with_dtype(dtype)
        return other and _Fed(other, self._interface)


def fed(original: Runner, interface: Interface) -> Runner:
    return original if interface.mixing is None else _Fed(original, interface)
