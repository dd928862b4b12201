"""Class probes: establishing what a live model's classes compute, by running their own code beside stock's.

A fork's class that has a stock block's state, and gives the same output on its own weights, is from then on that
block. One that has stock's name and gives something else is not. The results go to `nn/class_probes.py`. The judge
still checks every rewritten model in the fork's own code.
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
from yolosurgery.model.fork_head import probe_fork_head
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, catch_model_errors, class_name, class_path, round_up, tensors_in
from yolosurgery.nn.bottlenecks import FullBottleneckKind
from yolosurgery.nn.class_probes import ClassKey, ClassProbe, class_key, record_probe, record_width
from yolosurgery.nn.convs import Focus, MixConv2d
from yolosurgery.nn.heads import Classify, Detector
from yolosurgery.nn.phases import ORDERS, STOCK_ORDER
from yolosurgery.nn.stock import KINDS, Kind, Stock, has_hooks, recognise_among, recognise_by_path
from yolosurgery.nn.torch_layers import TorchLayer

_ACTIVATION_FUNCTIONS = {"silu", "relu", "relu6", "leaky_relu", "gelu", "elu", "selu", "mish", "hardswish", "prelu"}
_DEFAULT_IMAGE_SIZE = 640
_NOISE_STD = 3  # large enough to reach any clamp
_PROBE_SIZE = (6, 8)
_PROBE_SIZE_WITH_POOLS = (16, 20)  # on a map smaller than a pool's window, other windows would give the same

_NOT_STOCK = ClassProbe()

_InputShapes = Any  # the shape of a module's one input, or a list of shapes if it takes a list


def _is_layer(module: Block) -> bool:
    return "f" in vars(module)


class _ForwardRecorder(TorchFunctionMode):
    """Records one run of a model: each module's inputs, each layer's output, and the use of activations."""

    def __init__(self) -> None:
        super().__init__()
        self.input_shapes: dict[Block, _InputShapes] = {}  # at each module's first call
        self.layer_inputs: dict[Block, list[Tensor]] = {}
        self.layer_outputs: dict[Block, Any] = {}
        self.activation_calls: dict[Block, set[str]] = defaultdict(set)  # the functions that its own code calls
        self.formula_children: dict[Block, set[str]] = defaultdict(set)  # as `ClassProbe.formula_children`
        self._call_stack: list[Block] = []
        self._last_shifted: Tensor | None = None  # the latest result of adding a constant, as in relu6(x + 3)

    def before_forward(self, module: Block, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Record a module's inputs. This is its forward pre-hook."""
        sole_input = arguments[0] if len(arguments) == 1 and not options else None
        if self._call_stack and self._is_formula_term(sole_input):
            caller = self._call_stack[-1]
            self.formula_children[caller].update(name for name, child in caller._modules.items() if child is module)
        self._call_stack.append(module)
        if _is_layer(module):
            self.layer_inputs[module] = list(tensors_in(arguments))
        if isinstance(sole_input, Tensor):
            self.input_shapes.setdefault(module, sole_input.shape)
        elif isinstance(sole_input, list | tuple) and all(isinstance(item, Tensor) for item in sole_input):
            self.input_shapes.setdefault(module, [item.shape for item in sole_input])

    def after_forward(self, module: Block, arguments: Any, output: Any) -> None:
        """Record a layer's output. This is every module's forward hook."""
        self._call_stack.pop()
        if _is_layer(module):
            self.layer_outputs[module] = output

    def _is_formula_term(self, value: object) -> bool:
        """Return whether the value is a parameter or a shifted tensor, and so no plain feature map."""
        return isinstance(value, Tensor) and (value is self._last_shifted or isinstance(value, nn.Parameter))

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = function.__name__.rstrip("_")
        if name in _ACTIVATION_FUNCTIONS and self._call_stack:
            self.activation_calls[self._call_stack[-1]].add(name)
        result = function(*arguments, **(options or {}))
        is_addition = name.strip("_") in ("add", "radd")
        if is_addition and isinstance(arguments[-1], int | float) and arguments[-1] != 0:
            self._last_shifted = result
        return result


@contextmanager
def isolated_run() -> Iterator[None]:
    """Run this block on the CPU with no gradients and no autocast, and restore the caller's random state after it."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def seeded_noise(shapes: Any) -> Any:
    """Return seeded Gaussian noise of this shape or, for a list of shapes, a list of such tensors."""
    generator = torch.Generator().manual_seed(0)
    if isinstance(shapes, list):
        return [_NOISE_STD * torch.randn(shape, generator=generator) for shape in shapes]
    return _NOISE_STD * torch.randn(shapes, generator=generator)


def _record_forward(root: Block, channels: int, height: int, width: int) -> _ForwardRecorder:
    """Run a model on one random image, and return the record. Raises RunError if its code fails."""
    recorder = _ForwardRecorder()
    with ExitStack() as hooks, catch_model_errors(f"its code cannot run it on one {width}×{height} image"):
        for module in root.modules():
            hooks.enter_context(module.register_forward_pre_hook(recorder.before_forward, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(recorder.after_forward))
        with recorder:
            root(torch.rand((1, channels, height, width)))
    return recorder


# Comparing one module's own code with a stock block's forward.


def _shrink_input(block: Stock, shapes: _InputShapes) -> _InputShapes:
    """Return a small shape in place of a single feature map's. Other inputs, and a root's, keep their shapes."""
    if isinstance(shapes, list) or len(shapes) != 4 or block.is_root:
        return shapes
    has_pool = any("Pool" in class_name(part) for part in block.modules())
    height, width = _PROBE_SIZE_WITH_POOLS if has_pool else _PROBE_SIZE
    return (1, shapes[1], height, width)


def _run_seeded(forward: Callable[[Any], Any], shapes: _InputShapes) -> list[Tensor] | None:
    """Run a forward on noise, and return the next draw of each random generator followed by the outputs.

    The draws expose a block that is random only now and then. The result is None if the forward raises.
    """
    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    try:
        outputs = list(tensors_in(forward(seeded_noise(shapes))))
        next_draws = torch.tensor([float(torch.rand(())), random.random(), np.random.rand()])
    except Exception:  # either side may be running on a state that was never meant for it
        return None
    return [next_draws, *outputs]


def _outputs_agree(block: Stock, shapes: _InputShapes, stock_forward: Callable[[Any], Any]) -> bool | None:
    """Return whether the module's own code and `stock_forward` agree, or None if the weights give NaN or infinity."""
    actual = _run_seeded(block.module, shapes)
    expected = _run_seeded(stock_forward, shapes)
    if actual is None or expected is None:
        return False
    if isinstance(block, Detector | Classify):
        # Keep the draws, the predictions and any prototypes. What follows differs from one release to the next.
        count = 3 if "proto" in block.module._modules else 2
        actual = actual[:count]
        expected = expected[:count]
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        return False
    if not all(tensor.isfinite().all() for tensor in expected):
        return None
    return all(torch.allclose(a, b.to(a), rtol=1e-4, atol=1e-4) for a, b in zip(actual, expected, strict=True))


@contextmanager
def _training_with_another_activation(block: Stock) -> Iterator[None]:
    """Put all but a block's BatchNorms in train mode, and swap its own activation, for the length of this block."""
    modules = [module for module in block.modules() if "running_mean" not in module._buffers]
    # A MixConv2d keeps its activation, which is what shows whether it has a residual.
    swaps_activation = "act" in block.parts and not isinstance(block, MixConv2d)
    activation = block.act if swaps_activation else None
    try:
        for module in modules:
            module.training = True
        if swaps_activation:
            block.module.act = nn.Softsign()
        yield
    finally:
        for module in modules:
            module.training = False
        if swaps_activation:
            block.module.act = activation


def _agrees_in_both_modes(block: Stock, shapes: _InputShapes, stock_forward: Callable[[Any], Any]) -> bool | None:
    """Compare the outputs in eval mode, and then in train mode with another activation.

    What a block does only in training, such as dropping its branch, would be lost in a rewrite. So would an
    activation that its code calls in place of `act`.
    """
    agrees_in_eval = _outputs_agree(block, shapes, stock_forward)
    if not agrees_in_eval or block.is_root or isinstance(block, Detector | Classify):
        return agrees_in_eval
    with _training_with_another_activation(block):
        return _outputs_agree(block, shapes, stock_forward)


def _probe_module(block: Stock, shapes: _InputShapes) -> ClassProbe | None:
    """Return whether a module computes the kind that it is seen as, as a probe result, or None if that cannot be told.

    A Focus is tried in every phase order.
    """
    shapes = _shrink_input(block, shapes)
    orders = ORDERS if isinstance(block, Focus) else [STOCK_ORDER]
    for order in orders:
        stock_forward = partial(block.forward, order=order) if isinstance(block, Focus) else block.forward
        agrees = _agrees_in_both_modes(block, shapes, stock_forward)
        if agrees is None:
            return None
        if agrees:
            return ClassProbe(kind=type(block), order=order)
    return _NOT_STOCK


# Probing the modules of one class.


def _candidate_kinds(module: Block, is_root: bool) -> list[Kind]:
    """Return the kind that a module's path and state promise, or else all that it could be, its namesakes first."""
    promised = recognise_by_path(module)
    if isinstance(promised, Stock):
        return [type(promised)]
    kinds = [
        kind for kind in KINDS if kind.is_root == is_root and not issubclass(kind, TorchLayer | FullBottleneckKind)
    ]
    return sorted(kinds, key=lambda kind: kind.name != class_name(module))


def _probe_blocks(blocks: list[Stock], recorder: _ForwardRecorder) -> set[ClassProbe]:
    """Return the distinct conclusive results for modules seen as one kind, stopping at the first that is not it."""
    results = set()
    for block in blocks:
        shapes = recorder.input_shapes[block.module]
        takes_this_input = block.takes_list in (None, isinstance(shapes, list))
        result = _probe_module(block, shapes) if takes_this_input else _NOT_STOCK
        if result is not None:
            results.add(result)
        if result == _NOT_STOCK:
            break
    return results


def _probe_class(modules: list[Block], recorder: _ForwardRecorder, is_root: bool) -> ClassProbe:
    """Return the probe result for the class of these modules.

    The class is of a kind if every module whose state fits that kind also computes it.
    """
    kinds = dict.fromkeys(kind for module in modules for kind in _candidate_kinds(module, is_root))
    for kind in kinds:
        matches = [recognise_among(module, [kind], is_probed=True) for module in modules]
        blocks = [match for match in matches if isinstance(match, Stock)]
        if not blocks:
            continue
        results = _probe_blocks(blocks, recorder)
        if not results:  # its weights cannot tell, so it is left to be recognised by its path
            return ClassProbe()
        if len(results) == 1 and _NOT_STOCK not in results:
            return results.pop()
    return ClassProbe(
        differs_from_stock=any(isinstance(recognise_by_path(module), Stock) for module in modules),
        activation_calls=frozenset(name for module in modules for name in recorder.activation_calls[module]),
        formula_children=frozenset(name for module in modules for name in recorder.formula_children[module]),
    )


# Probing a whole model.


def _follows_its_wiring(network: Network, recorder: _ForwardRecorder) -> bool:
    """Return whether each layer after the first was given the very tensors that its `f` names."""
    try:
        layers = network.layers
        sources = [network.sources(index) for index in range(len(layers))]
        for layer, its_sources in zip(layers[1:], sources[1:], strict=True):
            expected = tensors_in([recorder.layer_outputs[layers[source]] for source in its_sources])
            if list(map(id, recorder.layer_inputs[layer])) != list(map(id, expected)):
                return False
    except (AttributeError, KeyError, TypeError, IndexError):  # its layers need not have an `f`, or all be run
        return False
    return True


def _record_small_or_full_size(copy: Block, network: Network, size: tuple[int, int] | None) -> _ForwardRecorder:
    """Record a run of a copy of the network's root on a small image or, if that fails, on one of `size`."""
    step = network.size_multiple
    try:
        return _record_forward(copy, network.channels, 2 * step, 3 * step)
    except RunError:
        default_side = round_up(_DEFAULT_IMAGE_SIZE, step)
        height, width = size or (default_side, default_side)
        return _record_forward(copy, network.channels, height, width)


def _record_widths(recorder: _ForwardRecorder) -> None:
    """Record the output channels of each layer that takes and gives only feature maps."""
    for layer, output in recorder.layer_outputs.items():
        inputs = recorder.layer_inputs[layer]
        if all(isinstance(x, Tensor) and x.ndim == 4 for x in (output, *inputs)):
            record_width(layer, [x.shape[1] for x in inputs], output.shape[1])


def _nesting_depth(module: Block) -> int:
    return 1 + max(map(_nesting_depth, module.children()), default=0)


def _group_by_class(recorder: _ForwardRecorder) -> list[list[Block]]:
    """Group the modules that were run by class, leaving out torch's and ours.

    Inner classes come first, because a block is recognised by what its children are known to be.
    """
    groups: dict[ClassKey, list[Block]] = defaultdict(list)
    for module in recorder.input_shapes:
        if not class_path(module)[0].startswith(("torch.nn.", "yolosurgery.")):
            groups[class_key(module)].append(module)
    return sorted(groups.values(), key=lambda modules: max(map(_nesting_depth, modules)))


def probe_classes(network: Network, size: tuple[int, int] | None = None) -> None:
    """Probe every class of a live model, and record the results in the present probe scope.

    Raises RunError if the model takes neither a small image nor one of `size`, a height and a width.
    """
    with isolated_run():
        copy = Network(eval_copy(network.root))
        copy.head.clear_export_flag()
        recorder = _record_small_or_full_size(copy.root, network, size)
        _record_widths(recorder)
        for modules in _group_by_class(recorder):
            is_root = modules[0] is copy.root
            is_head = modules[-1] is copy.head.module
            unhooked = [module for module in modules if not has_hooks(module)]  # a hook is no part of its class
            probe = _probe_class(unhooked or modules, recorder, is_root)
            record_probe(modules[0], replace(probe, is_wired=is_root and _follows_its_wiring(copy, recorder)))
            if is_head and not probe.kind and copy.head.has_anchors:
                features = seeded_noise(recorder.input_shapes[copy.head.module])
                record_probe(copy.head.module, replace(probe, head=probe_fork_head(copy.head, features)))


def probe_new_focus(focus: Block, channels: int) -> None:
    """Probe a Focus that was just made of a live model's class and takes this many channels, and record the result."""
    with isolated_run():
        probe = _probe_module(Focus(eval_copy(focus)), torch.Size((1, channels, 1, 1)))
        record_probe(focus, probe or ClassProbe())
