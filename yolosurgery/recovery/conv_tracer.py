"""Which BatchNorm and which activation follow each convolution in a fork's own blocks, found by watching a run."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from yolosurgery.model.probing import undisturbed
from yolosurgery.nn.block import Block, tensors_in


class ConvBnActTracer(TorchFunctionMode):
    def __init__(self, root: Block, watched: Iterable[Block], images: Tensor) -> None:
        super().__init__()
        watched = list(watched)
        self._owners = {tensor: module for module in watched for tensor in (*module.parameters(), *module.buffers())}
        self._makers: dict[Tensor, Block] = {}
        self._readers: dict[Block, list[Block | None]] = defaultdict(list)  # None for any other call
        self._uses: Counter[Block] = Counter()
        self._depth = 0
        with ExitStack() as hooks, undisturbed():
            for module in watched:
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._leave))
            with self:
                root(images)
        self._makers.clear()

    def _read(self, values: Any, reader: Block | None) -> None:
        for tensor in tensors_in(values) if not self._depth else ():
            if tensor in self._makers:
                self._readers[self._makers[tensor]].append(reader)
            if tensor in self._owners:
                self._uses[self._owners[tensor]] += 2

    def _enter(self, module: Block, arguments: Any) -> None:
        self._read(arguments, module)
        self._uses[module] += 1
        self._depth += 1

    def _leave(self, module: Block, arguments: Any, output: Tensor) -> None:
        self._depth -= 1
        self._makers[output] = module

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        if function is Tensor.__setitem__ or next(tensors_in(result), None) is not None:
            self._read((arguments, options), None)
        return result

    def is_plain(self, module: Block) -> bool:
        """Whether it is called once, and nothing else uses its tensors."""
        return self._uses[module] == 1

    def after(self, module: Block) -> Block | None:
        """The watched module that alone reads its output."""
        readers = self._readers[module]
        return readers[0] if len(readers) == 1 else None
