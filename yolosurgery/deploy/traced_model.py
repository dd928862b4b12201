"""The module that is traced into a graph: a copy of the model, between its preprocessing and its postprocessing."""

from collections.abc import Sequence
from functools import partial
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from yolosurgery.deploy.config import ExportConfig
from yolosurgery.deploy.fork_raw_maps import compute_raw_maps
from yolosurgery.deploy.paired_stem import pair_stem
from yolosurgery.deploy.postprocessing import postprocess, rearrange_rows
from yolosurgery.deploy.preprocessing import fold_preprocessing
from yolosurgery.model.copies import clone, fused_eval_copy
from yolosurgery.model.head import Head
from yolosurgery.model.network import Network
from yolosurgery.nn.block import Block, as_pair, tensors_in


def _pool_one_axis(pool: Block, x: Tensor) -> Tensor:
    """Compute an adaptive pool with an output size of (1, None) or (None, 1), as a reduction."""
    axis = 2 + as_pair(pool.output_size).index(1)
    if isinstance(pool, nn.AdaptiveAvgPool2d):
        return x.mean(axis, keepdim=True)
    return x.max(axis, keepdim=True).values


def _forward_without_fast_path(attention: Any, *args: Any, **kwargs: Any) -> Any:
    """Run an attention module without torch's fused kernel, which has no ONNX operator."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        return type(attention).forward(attention, *args, **kwargs)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _threshold_with_where(module: nn.Threshold, x: Tensor) -> Tensor:
    return torch.where(x > module.threshold, x, torch.full_like(x, module.value))


def _make_traceable(module: Block) -> None:
    """Patch a module that the exporter cannot write, or writes badly, so that it computes the same in another way."""
    if isinstance(module, nn.Upsample):
        if all(factor and factor == int(factor) for factor in as_pair(module.scale_factor)):
            module.recompute_scale_factor = None  # it would be traced as arithmetic on shapes
    elif isinstance(module, nn.AdaptiveAvgPool2d | nn.AdaptiveMaxPool2d):
        if set(as_pair(module.output_size)) == {None, 1}:
            vars(module)["forward"] = partial(_pool_one_axis, module)
    elif isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer):
        vars(module)["forward"] = partial(_forward_without_fast_path, module)
    elif isinstance(module, nn.RReLU):
        vars(module)["forward"] = partial(functional.leaky_relu, negative_slope=(module.lower + module.upper) / 2)
    elif isinstance(module, nn.Threshold):
        vars(module)["forward"] = partial(_threshold_with_where, module)


def _assign_columns(target: Tensor, columns: Sequence[int], values: Tensor) -> None:
    """Do `target[..., columns] = values`, with one slice for each column."""
    for position, column in enumerate(columns):
        expanded = values.expand_as(target[..., columns])
        stop = None if column == -1 else column + 1
        target[..., column:stop] = expanded[..., position : position + 1]


class _TracePatches(TorchFunctionMode):
    """Replaces two tensor operations that forks use and the exporter mishandles.

    It takes `x.data` for a constant, and it cannot write an assignment to a list of columns.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_data = getattr(function, "__self__", None) is Tensor.data and function.__name__ == "__get__"
        if reads_data:
            return args[0]
        if function is Tensor.__setitem__:
            match args:
                case (Tensor() as target, (EllipsisType(), list() as columns), Tensor() as values):
                    _assign_columns(target, columns, values)
                    return None
        return function(*args, **(kwargs or {}))


class TracedModel(nn.Module):
    """A fused copy of a model, with the input and the outputs that an ExportConfig asks for.

    A fork's blocks run their own code. So does the decoding, if the head or the root is the fork's.
    """

    def __init__(self, network: Network, config: ExportConfig) -> None:
        super().__init__()
        self.head = network.head  # the original's, which describes the outputs and is never changed
        self.config = config
        self.network = fused_eval_copy(network.root)
        copy = Network(self.network)
        self.preprocess = fold_preprocessing(network, copy, config)
        if config.paired_stem:
            pair_stem(copy)
        for module in self.network.modules():
            _make_traceable(module)
        copy.head.clear_export_flag()

        has_stock_decoding = network.has_stock_root and not self.head.fork_probe
        self.uses_our_postprocessing = self.head.is_detector and (config.raw or has_stock_decoding)
        self.is_classifier = self.head.task == "classify" and network.has_stock_root

        # A fork's root may go on to use what its head returns. So that head stays, and a second one gives the maps.
        self.second_head = None if network.has_stock_root else clone(copy.head.module)
        if self.second_head is not None:
            vars(copy.head.module).pop("forward", None)
        if self.uses_our_postprocessing:
            self._make_head_return_maps(copy.head if self.second_head is None else Head(self.second_head))

    def _make_head_return_maps(self, head_copy: Head) -> None:
        """Patch a copy of the head to return the raw maps that `postprocess` takes."""
        groups = [output_map.parts for output_map in self.config.output_maps(self.head)]
        if self.head.fork_probe:
            vars(head_copy.module)["forward"] = partial(compute_raw_maps, head_copy, groups)
        else:
            head_copy.return_split_outputs(self.head, groups)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        head_inputs: list[Tensor] = []

        def record_head_inputs(_module: Any, inputs: Any) -> None:
            head_inputs.extend(tensors_in(inputs))

        head_module = Network(self.network).head.module
        with head_module.register_forward_pre_hook(record_head_inputs), _TracePatches():
            outputs = list(tensors_in(self.network(self.preprocess(images))))
        if self.uses_our_postprocessing:
            maps = outputs if self.second_head is None else self.second_head(head_inputs)
            return tuple(postprocess(maps, self.head, self.config))
        if self.is_classifier:
            needs_softmax = self.config.is_for_ultralytics and not self.head.is_for_ultralytics
            return (outputs[0].softmax(1) if needs_softmax else outputs[0],)
        if self.head.is_detector:  # drop the five-dimensional raw maps that it returns beside its rows
            rows, *others = (output for output in outputs if output.ndim != 5)
            return (rearrange_rows(rows, self.head, self.config), *others)
        return tuple(outputs)
