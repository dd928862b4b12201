"""Running a rewrite that the user wrote.

It sees only copies, so that nothing it changes in place can reach the original that the parity check compares with.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolosurgery.errors import RequestError, format_count
from yolosurgery.graph.edit import Already, Build, Edit, LeftAlone, Outcome, Plan, Refusal, Site
from yolosurgery.graph.maker import Maker
from yolosurgery.model.copies import clone, wrap_like
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import Block, class_name
from yolosurgery.nn.stock import non_stock_parts
from yolosurgery.options import RewriteOptions


def _name_of(plan: object) -> str:
    """Return the name of a function, looking through `partial`, or else the class of a callable object."""
    function = getattr(plan, "func", plan)
    return str(getattr(function, "__name__", class_name(plan)))


def _copy_tensor(tensor: Tensor) -> Tensor:
    return wrap_like(tensor, tensor.detach().clone(), tensor.requires_grad)


def _deep_copy(network: Network | None) -> Network | None:
    return network and Network(clone(network.root, _copy_tensor))


class CustomPlan:
    """A user's plan, wrapped so that it runs on copies and its results are checked."""

    def __init__(self, plan: Plan) -> None:
        self.name = _name_of(plan)
        self._plan = plan
        self._copies: Weights | None = None

    def __call__(self, site: Site, options: RewriteOptions) -> Outcome:
        """Return the user's outcome for a layer, with each of its builds wrapped in the same way."""
        if self._copies is None or site.index == 0:  # each survey starts at layer 0, and gets new copies
            self._copies = Weights(_deep_copy(site.weights.model), _deep_copy(site.weights.ema))
        outcome = self._plan(replace(site, weights=self._copies))
        if not isinstance(outcome, Edit | Already | LeftAlone | Refusal | None):
            raise RequestError(f"{self.name} has to return an Edit, a Refusal or None, not a {class_name(outcome)}.")
        if not isinstance(outcome, Edit):
            return outcome
        layers_left = len(site.network.layers) - site.index
        if not 0 < outcome.replaces <= layers_left or outcome.becomes < 0:
            raise RequestError(f"The Edit of {self.name} replaces layers that the model does not have.")
        for index in range(site.index, site.index + outcome.replaces - 1):
            if site.network.consumers(index) != [index + 1]:
                return Refusal("another layer reads the inside of what would be replaced")

        def wrap(build: Build, becomes: int) -> Build:
            return partial(self._run_build, build, becomes, site.original_index)

        consumer_builds = {index: wrap(build, becomes=1) for index, build in outcome.readers.items()}
        return replace(outcome, build=wrap(outcome.build, outcome.becomes), readers=consumer_builds)

    def _run_build(self, build: Build, becomes: int, seed: int, make: Maker) -> list[Block]:
        """Run a user's build on copies of its layers, and check the `becomes` layers that it has to return."""
        existing_classes = {type(module) for layer in make.layers for module in layer.modules()}
        make.copy_layers()
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # the model and its EMA get the same new weights
            layers: Any = build(make)
        are_modules = isinstance(layers, list) and all(isinstance(layer, nn.Module) for layer in layers)
        if not are_modules or len(layers) != becomes:
            raise RequestError(
                f"The build of {self.name} has to return a list of {format_count(becomes, 'module')}: see `becomes`."
            )
        for layer in layers:
            non_stock = [module for module, _ in non_stock_parts(layer) if type(module) not in existing_classes]
            if non_stock and make.network.is_from_file:
                raise RequestError(
                    f"{self.name} puts in a {class_name(non_stock[0])}, which is not stock, so YOLOv5 could not load "
                    "the file. Load the model in your repo, and use yolosurgery.rewrite."
                )
            make.adopt(layer)
        return layers
