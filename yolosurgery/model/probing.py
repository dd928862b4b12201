"""Finding out what a live model's classes compute, by running their own code beside stock's.

A fork's class that has a stock block's state, and gives the same on its own weights, is from then on that block. One
that has stock's name and gives something else is not. The judge still checks every result in the fork's own code.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from yolosurgery.errors import RunError
from yolosurgery.model.copies import eval_copy
from yolosurgery.model.network import Network
from yolosurgery.model.own_head import own_head
from yolosurgery.nn import class_probes
from yolosurgery.nn.block import Block, class_name, class_path, round_up, running, tensors_in
from yolosurgery.nn.bottlenecks import Textbook
from yolosurgery.nn.class_probes import ClassProbe
from yolosurgery.nn.convs import Focus, MixConv2d
from yolosurgery.nn.heads import Classify, Detector
from yolosurgery.nn.phases import ORDERS, STOCK_ORDER
from yolosurgery.nn.stock import KINDS, Kind, Stock, as_one_of, by_path, has_hooks
from yolosurgery.nn.torch_layers import TorchLayer

_ACTIVATION_FUNCTIONS = {"silu", "relu", "relu6", "leaky_relu", "gelu", "elu", "selu", "mish", "hardswish", "prelu"}
_USUAL_SIZE = 640
_SPREAD = 3  # of the noise, so that it reaches any clamp


class _Watch(TorchFunctionMode):
    """One run: what each module is first called with, and the activations that its own code calls as functions."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[Block, Any] = {}
        self.taken: dict[Block, list[Tensor]] = {}
        self.outputs: dict[Block, Any] = {}
        self.activations: dict[Block, set[str]] = defaultdict(set)
        self.in_formulas: dict[Block, set[str]] = defaultdict(set)
        self._running: list[Block] = []
        self._shifted: Tensor | None = None  # by a constant, in the latest such call

    def enter(self, module: Block, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        given = arguments[0] if len(arguments) == 1 and not options else None
        if isinstance(given, Tensor) and (given is self._shifted or isinstance(given, nn.Parameter)):
            for caller in self._running[-1:]:
                self.in_formulas[caller].update(name for name, child in caller._modules.items() if child is module)
        self._running.append(module)
        if "f" in vars(module):
            self.taken[module] = list(tensors_in(arguments))
        if isinstance(given, Tensor):
            self.inputs.setdefault(module, given.shape)
        elif isinstance(given, list | tuple) and all(isinstance(part, Tensor) for part in given):
            self.inputs.setdefault(module, [part.shape for part in given])

    def leave(self, module: Block, arguments: Any, output: Any) -> None:
        self._running.pop()
        if "f" in vars(module):  # a layer
            self.outputs[module] = output

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if (name := function.__name__.rstrip("_")) in _ACTIVATION_FUNCTIONS and self._running:
            self.activations[self._running[-1]].add(name)
        result = function(*arguments, **(options or {}))
        if name.strip("_") in ("add", "radd") and isinstance(arguments[-1], int | float) and arguments[-1]:
            self._shifted = result
        return result


@contextmanager
def undisturbed() -> Iterator[None]:
    """No gradients and no autocast, and the caller's random state put back afterwards."""
    pythons, numpys = random.getstate(), np.random.get_state()
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        try:
            yield
        finally:
            random.setstate(pythons)
            np.random.set_state(numpys)


def _watched(copy: Block, shape: tuple[int, ...]) -> _Watch:
    watch = _Watch()
    with ExitStack() as hooks, running(f"its code cannot run it on one {shape[3]}×{shape[2]} image"):
        for module in copy.modules():
            hooks.enter_context(module.register_forward_pre_hook(watch.enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(watch.leave))
        with watch:
            copy(torch.rand(shape))
    return watch


def noise(shapes: Any) -> Any:
    generator = torch.Generator().manual_seed(0)
    if isinstance(shapes, list):
        return [_SPREAD * torch.randn(shape, generator=generator) for shape in shapes]
    return _SPREAD * torch.randn(shapes, generator=generator)


def _trial_shape(block: Stock, shapes: Any) -> Any:
    """Small, but for where a map smaller than a pool's window would hide another window."""
    if isinstance(shapes, list) or len(shapes) != 4 or block.is_root:
        return shapes
    has_pool = any("Pool" in class_name(part) for part in block.modules())
    return (1, shapes[1], *((16, 20) if has_pool else (6, 8)))


def _outputs(forward: Callable[[Any], Any], shapes: Any) -> list[Tensor] | None:
    """First comes the next draw of each random generator, so that a block which is random only now and then shows."""
    for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
        seed(0)
    try:
        outputs = list(tensors_in(forward(noise(shapes))))
        return [torch.tensor([float(torch.rand(())), random.random(), np.random.rand()]), *outputs]
    except Exception:  # either side may be running on a state that was never meant for it
        return None


def _agree(block: Stock, shapes: Any, forward: Callable[[Any], Any]) -> bool | None:
    """None if the weights give NaN, and so cannot tell."""
    module = block.module
    theirs, ours = _outputs(module, shapes), _outputs(forward, shapes)
    if not theirs or not ours:
        return False
    if isinstance(block, Detector | Classify):  # what follows the predictions differs from one release to the next
        theirs, ours = (side[: 2 + ("proto" in module._modules)] for side in (theirs, ours))
    if [t.shape for t in theirs] != [t.shape for t in ours]:
        return False
    if not all(t.isfinite().all() for t in ours):
        return None
    return all(torch.allclose(a, b.to(a), 1e-4, 1e-4) for a, b in zip(theirs, ours, strict=True))


def _agree_in_both_modes(block: Stock, shapes: Any, forward: Callable[[Any], Any]) -> bool | None:
    """What a block does only in training, such as dropping its branch, would be lost in a rewrite.

    The second run also has another activation, which the block has to follow.
    """
    in_eval = _agree(block, shapes, forward)
    if not in_eval or block.is_root or isinstance(block, Detector | Classify):
        return in_eval
    parts = [part for part in block.modules() if "running_mean" not in part._buffers]
    acts = {block.module: block.act} if "act" in block.parts and not isinstance(block, MixConv2d) else {}
    try:
        for part in parts:
            part.training = True
        for conv in acts:
            conv.act = nn.Softsign()
        return _agree(block, shapes, forward)
    finally:
        for part in parts:
            part.training = False
        for conv, act in acts.items():
            conv.act = act


def _trial(block: Stock, shapes: Any) -> ClassProbe | None:
    """None if it cannot tell."""
    shapes = _trial_shape(block, shapes)
    for order in ORDERS if isinstance(block, Focus) else [STOCK_ORDER]:
        forward = partial(block.forward, order=order) if isinstance(block, Focus) else block.forward
        if (agrees := _agree_in_both_modes(block, shapes, forward)) is not False:
            return ClassProbe(type(block), order=order) if agrees else None
    return ClassProbe()


def _candidates(module: Block, is_root: bool) -> list[Kind]:
    if isinstance(promised := by_path(module), Stock):
        return [type(promised)]
    kinds = [kind for kind in KINDS if kind.is_root == is_root and not issubclass(kind, TorchLayer | Textbook)]
    return sorted(kinds, key=lambda kind: kind.name != class_name(module))


def _finding(modules: list[Block], watch: _Watch, is_root: bool) -> ClassProbe:
    """For one class. Every one of its `modules` whose state fits a kind has to compute that kind."""
    for kind in dict.fromkeys(kind for module in modules for kind in _candidates(module, is_root)):
        blocks = [block for module in modules if isinstance(block := as_one_of(module, [kind], True), Stock)]
        found = set()
        for block in blocks:
            shapes = watch.inputs[block.module]
            found.add(_trial(block, shapes) if kind.takes_list in (None, isinstance(shapes, list)) else ClassProbe())
            if ClassProbe() in found:
                break
        shown = [finding for finding in found if finding]
        if blocks and not shown:
            return ClassProbe()
        if len(shown) == 1 and shown[0].kind:
            return shown[0]
    differs = any(isinstance(by_path(module), Stock) for module in modules)
    called, in_formulas = (
        frozenset().union(*map(seen.__getitem__, modules)) for seen in (watch.activations, watch.in_formulas)
    )
    return ClassProbe(differs=differs, activations=called, in_formulas=in_formulas)


def _is_wired(network: Network, watch: _Watch) -> bool:
    try:
        wiring = [(layer, network.sources(n)) for n, layer in enumerate(network.layers)][1:]
        given = [(watch.taken[layer], [watch.outputs[network.layers[n]] for n in sources]) for layer, sources in wiring]
    except (AttributeError, KeyError, TypeError, IndexError):  # its layers need not have an `f`, or all be run
        return False
    return all(list(map(id, taken)) == list(map(id, tensors_in(outputs))) for taken, outputs in given)


def _height(module: Block) -> int:
    return 1 + max(map(_height, module.children()), default=0)


def probe_classes(network: Network, size: tuple[int, int] | None = None) -> None:
    """Records its findings. Raises RunError if the model takes neither a small image nor one of `size`."""
    stride = network.size_step
    with undisturbed():
        copy = Network(eval_copy(network.root))
        copy.head.stop_exporting()
        try:
            watch = _watched(copy.root, (1, network.channels, 2 * stride, 3 * stride))
        except RunError:
            watch = _watched(copy.root, (1, network.channels, *(size or [round_up(_USUAL_SIZE, stride)] * 2)))
        for layer, output in watch.outputs.items():
            if all(isinstance(x, Tensor) and x.ndim == 4 for x in (output, *watch.taken[layer])):
                class_probes.record_width(layer, [x.shape[1] for x in watch.taken[layer]], output.shape[1])
        classes = defaultdict(list)
        for module in watch.inputs:
            if not class_path(module)[0].startswith(("torch.nn.", "yolosurgery.")):
                classes[class_probes.key(module)].append(module)
        for modules in sorted(classes.values(), key=lambda modules: max(map(_height, modules))):
            unhooked = [module for module in modules if not has_hooks(module)]  # a hook is no part of its class
            finding = _finding(unhooked or modules, watch, is_root := modules[0] is copy.root)
            class_probes.record(modules[0], replace(finding, is_wired=is_root and _is_wired(copy, watch)))
            if modules[-1] is copy.head.module and not finding.kind and copy.head.has_anchors:
                head = own_head(copy.head, noise(watch.inputs[modules[-1]]))
                class_probes.record(modules[-1], replace(finding, head=head))


def probe_new_focus(focus: Block, channels: int) -> None:
    """For one that was just made of a live model's class."""
    with undisturbed():
        class_probes.record(focus, _trial(Focus(eval_copy(focus)), torch.Size((1, channels, 1, 1))) or ClassProbe())
