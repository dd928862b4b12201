"""Finding the convolution → BatchNorm → activation chains in a fork's blocks, by tracing one forward pass.

A stock block's structure is known. A fork's code may use its submodules in any way, so two of them count as chained
only if the trace shows that the second is the sole consumer of the first one's output.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from yolosurgery.model.probing import isolated_run
from yolosurgery.nn.block import Block, tensors_in


class ConvBnActTracer(TorchFunctionMode):
    """Runs `root` on `images` when it is constructed, and records what consumes each watched module's output.

    Forward hooks see the calls of the watched modules, and `__torch_function__` sees every other tensor operation.
    """

    def __init__(self, root: Block, watched: Iterable[Block], images: Tensor) -> None:
        super().__init__()
        watched = list(watched)
        self._owners = {tensor: module for module in watched for tensor in (*module.parameters(), *module.buffers())}
        self._producers: dict[Tensor, Block] = {}
        self._consumers: dict[Block, list[Block | None]] = defaultdict(list)  # None for any other operation
        self._call_counts: Counter[Block] = Counter()
        self._used_externally: set[Block] = set()  # outside code reads their parameters or buffers
        self._depth = 0  # the number of watched modules that are running
        with ExitStack() as hooks, isolated_run():
            for module in watched:
                hooks.enter_context(module.register_forward_pre_hook(self._enter_module))
                hooks.enter_context(module.register_forward_hook(self._leave_module))
            with self:
                root(images)
        self._producers.clear()  # frees the feature maps

    def _record_inputs(self, inputs: Any, consumer: Block | None) -> None:
        if self._depth:
            return  # the operations inside a watched module are part of its one call
        for tensor in tensors_in(inputs):
            if tensor in self._producers:
                self._consumers[self._producers[tensor]].append(consumer)
            if tensor in self._owners:
                self._used_externally.add(self._owners[tensor])

    def _enter_module(self, module: Block, arguments: Any) -> None:
        self._record_inputs(arguments, module)
        self._call_counts[module] += 1
        self._depth += 1

    def _leave_module(self, module: Block, arguments: Any, output: Tensor) -> None:
        self._depth -= 1
        self._producers[output] = module

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        # A call that gives no tensor, such as `x.size()`, consumes no values. Item assignment is the exception.
        returns_tensor = next(tensors_in(result), None) is not None
        if returns_tensor or function is Tensor.__setitem__:
            self._record_inputs((arguments, options), None)
        return result

    def is_fusable(self, module: Block) -> bool:
        """Return whether the module was called exactly once, and nothing else used its parameters or buffers."""
        return self._call_counts[module] == 1 and module not in self._used_externally

    def sole_consumer(self, module: Block) -> Block | None:
        """Return the watched module that is the only consumer of this module's output, if there is one."""
        consumers = self._consumers[module]
        return consumers[0] if len(consumers) == 1 else None
