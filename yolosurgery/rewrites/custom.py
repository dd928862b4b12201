"""A user's own rewrite. It sees only copies, so that nothing it changes in place can reach the check's original."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from yolosurgery.errors import RequestError, counted
from yolosurgery.graph.edit import Already, Build, Edit, LeftAlone, Outcome, Refusal, Site
from yolosurgery.graph.maker import Maker
from yolosurgery.model.copies import clone, like
from yolosurgery.model.network import Network
from yolosurgery.model.weights import Weights
from yolosurgery.nn.block import Block, class_name
from yolosurgery.nn.stock import foreign_parts
from yolosurgery.options import RewriteOptions


def name_of_plan(plan: object) -> str:
    return str(getattr(getattr(plan, "func", plan), "__name__", class_name(plan)))


def _copy(network: Network | None) -> Network | None:
    return network and Network(clone(network.root, lambda t: like(t, t.detach().clone(), t.requires_grad)))


def _build(name: str, edit: Edit, number: int, make: Maker) -> list[Block]:
    known = {type(part) for layer in make.layers for part in layer.modules()}
    make.take_copies()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(number)  # the model and its EMA get the same new weights
        built: Any = edit.build(make)
    if not (isinstance(built, list) and len(built) == edit.becomes and all(isinstance(b, nn.Module) for b in built)):
        raise RequestError(
            f"The build of {name} has to return a list of {counted(edit.becomes, 'module')}: see `becomes`."
        )
    for layer in built:
        foreign = [part for part, _ in foreign_parts(layer) if type(part) not in known]
        if foreign and make.network.is_from_file:
            raise RequestError(
                f"{name} puts in a {class_name(foreign[0])}, which is not stock, so YOLOv5 could not load the file. "
                "Load the model in your repo, and use yolosurgery.rewrite."
            )
        make.adopt(layer)
    return built


class CustomPlan:
    def __init__(self, plan: Callable[[Site], Outcome]) -> None:
        self._plan, self.name = plan, name_of_plan(plan)
        self._copies: Weights | None = None

    def __call__(self, site: Site, options: RewriteOptions) -> Outcome:
        if self._copies is None or site.index == 0:
            self._copies = Weights(_copy(site.weights.model), _copy(site.weights.ema))
        outcome = self._plan(replace(site, weights=self._copies))
        if not isinstance(outcome, Edit | Already | LeftAlone | Refusal | None):
            raise RequestError(f"{self.name} has to return an Edit, a Refusal or None, not a {class_name(outcome)}.")
        if not isinstance(outcome, Edit):
            return outcome
        if not 0 < outcome.replaces <= len(site.network.layers) - site.index or outcome.becomes < 0:
            raise RequestError(f"The Edit of {self.name} replaces layers that the model does not have.")
        for index in range(site.index, site.index + outcome.replaces - 1):
            if site.network.readers(index) != [index + 1]:
                return Refusal("another layer reads the inside of what would be replaced")

        def guarded(edit: Edit) -> Build:
            return partial(_build, self.name, edit, site.original_index)

        readers = {index: guarded(Edit(build)) for index, build in outcome.readers.items()}
        return replace(outcome, build=guarded(outcome), readers=readers)
