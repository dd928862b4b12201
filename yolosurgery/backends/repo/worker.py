"""The script that runs one checkpoint in the user's own YOLOv5 code, for `runner.RepoRunner`.

It may be started by an old Python that lacks yolosurgery, so it stands alone and keeps to Python 3.6.
`process.py` and `loader.py` import `Parent`, `enter_repo` and `unpickle` from here.
"""

import os
import pathlib
import pickle
import socket
import subprocess
import sys
import traceback
import types
from contextlib import suppress
from functools import partial
from typing import Any, Dict, List

PICKLE_PROTOCOL = 4  # the newest that Python 3.6 reads


class Parent:
    """The child's end of `transport.ChildProcess`. It takes over stdin and stdout, so no other code can use them."""

    def __init__(self) -> None:
        self._requests = os.fdopen(os.dup(0), "rb")
        self._answers = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)  # whatever the repo prints goes to the log

    def receive(self) -> Any:
        """Wait for the next message. Raises EOFError once the parent has closed the pipe."""
        return pickle.load(self._requests)

    def send(self, message: Any) -> None:
        """Send one message."""
        self._answers.write(pickle.dumps(message, PICKLE_PROTOCOL))
        self._answers.flush()


def _tensors_in(output: Any) -> List[Any]:
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, (list, tuple)):
        return [tensor for item in output for tensor in _tensors_in(item)]
    return [output] if hasattr(output, "numpy") else []


def _no_network(*arguments: Any, **options: Any) -> Any:
    raise OSError("yolosurgery lets a repo's code download nothing")


class _NoProgram(subprocess.Popen):
    """A Popen whose every program exits with status 1. YOLOv5 runs git and pip as it is imported."""

    def __init__(self, args: Any, *arguments: Any, **options: Any) -> None:
        options.update(shell=False, executable=None)
        super().__init__([sys.executable, "-ISc", "raise SystemExit(1)"], *arguments, **options)


def _disable_downloads() -> None:
    """Disable sockets and subprocesses in this whole process.

    That stops what YOLOv5 does by itself, and is no sandbox for hostile code.
    """
    for name in ("connect", "connect_ex", "sendto"):
        setattr(socket.socket, name, _no_network)
    vars(socket).update(dict.fromkeys(("getaddrinfo", "gethostbyname", "gethostbyname_ex"), _no_network))
    vars(subprocess).update(Popen=_NoProgram)
    vars(os).update(system=lambda command: 1)
    try:
        from PIL import ImageFont
    except ImportError:
        return
    open_font = ImageFont.truetype

    def any_font(*arguments: Any, **options: Any) -> Any:
        """Open a font, or the default one. v6.0 downloads a font on import unless this succeeds."""
        try:
            return open_font(*arguments, **options)
        except OSError:
            return ImageFont.load_default()

    ImageFont.truetype = any_font


def enter_repo(repo: str) -> None:
    """Make the repo importable, with its downloads disabled."""
    import torch  # noqa: F401  # first, since it may run programs to find its libraries

    _disable_downloads()
    sys.path.insert(0, repo)
    if os.path.exists(os.path.join(repo, "__init__.py")):  # the PyPI package imports itself as `yolov5`
        sys.path.append(os.path.dirname(repo))


class _Unpickler(pickle.Unpickler):
    """An unpickler that also reads paths from the other operating system, and Python 3.13's `pathlib._local`."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return getattr(pathlib, name if name.startswith("Pure") else "Path")
        return super().find_class(module, name)


def unpickle(path: str) -> Any:
    """Load a checkpoint with the repo's classes. This runs their code."""
    import torch

    module: Any = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)
    with open(path, "rb") as stream:
        return torch.load(stream, map_location="cpu", pickle_module=module)


def _disable_tf32() -> None:
    import torch

    backends: Any = torch.backends
    if hasattr(backends.cudnn, "conv"):
        backends.cudnn.conv.fp32_precision = backends.cuda.matmul.fp32_precision = "ieee"
    else:
        backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = False


def _repair_old_module(module: Any) -> None:
    """Make the repairs of YOLOv5's own loader, which we cannot call because it may download things."""
    import torch

    state = vars(module)
    if isinstance(state.get("grid"), list):
        module.grid = [torch.zeros(1) for _ in module.grid]
        state.setdefault("inplace", True)
        builds_anchor_grid = hasattr(module, "_make_grid") and "anchor_grid" in module._make_grid.__code__.co_varnames
        if builds_anchor_grid and "anchor_grid" in module._buffers:
            del module.anchor_grid
            module.anchor_grid = [torch.zeros(1) for _ in module.grid]
    elif isinstance(module, torch.nn.Upsample):
        state.setdefault("recompute_scale_factor", None)
    elif type(module).__name__ == "Hardswish":
        state.setdefault("inplace", False)


def _load_model(path: str, device: str) -> Any:
    """Return the model that predicts, out of any wrapper, in fp32 and eval mode."""
    import torch

    model = unpickle(path)
    if device.startswith("cuda"):
        _disable_tf32()
    if isinstance(model, dict):
        model = model.get("ema") or model["model"]
    while not isinstance(model._modules.get("model"), torch.nn.Sequential):
        model = next(model._modules[key] for key in ("model", "module", "_orig_mod") if key in model._modules)
    for module in model.modules():
        _repair_old_module(module)
    return model.float().eval().to(device)


def _to_numpy(tensor: Any) -> Any:
    import torch

    if tensor.dtype != torch.float64:
        tensor = tensor.float()
    return tensor.cpu().numpy().copy()


class _Worker:
    """Runs one checkpoint on the arrays in a scratch folder, and writes the results there."""

    def __init__(self, path: str, device: str, folder: str) -> None:
        self._path = path
        self._device = device
        self._folder = folder
        self._models: Dict[Any, Any] = {}  # by dtype

    def load(self) -> None:
        """Load the model in fp32."""
        import torch

        self._models[torch.float32] = _load_model(self._path, self._device)

    def run(self, with_layers: bool, with_undecoded: bool) -> None:
        """Run the model on input.npy, in that array's dtype, and write outputs.npz and layers.npz."""
        import numpy as np
        import torch

        images = torch.from_numpy(np.load(os.path.join(self._folder, "input.npy")))
        lacks_dtype = self._device == "mps" and images.dtype == torch.float64
        images = images.to("cpu" if lacks_dtype else self._device)
        if images.dtype not in self._models:
            self._models[images.dtype] = _load_model(self._path, str(images.device)).to(images.dtype)
        model = self._models[images.dtype]
        with np.load(os.path.join(self._folder, "injected.npz")) as stored:
            injected = {int(index): torch.from_numpy(stored[index]).to(images) for index in stored.files}

        head = model.model[-1]
        head_inputs: List[Any] = []
        layers: Dict[str, Any] = {}

        def tap(index: int, module: Any, inputs: Any, output: Any) -> Any:
            if isinstance(output, torch.Tensor) and output.dim() == 4:
                layers[str(index)] = _to_numpy(output)
            return injected.get(index)

        hooks = []
        if with_layers:
            hooks += [layer.register_forward_hook(partial(tap, index)) for index, layer in enumerate(model.model)]
        if with_undecoded:
            hooks.append(head.register_forward_pre_hook(lambda module, inputs: head_inputs.extend(inputs[0])))
        try:
            with torch.no_grad():
                output = model(images)
        finally:
            for hook in hooks:
                hook.remove()

        outputs = {f"output{number}": _to_numpy(tensor) for number, tensor in enumerate(_tensors_in(output))}
        if head_inputs:
            head.training = True
            with torch.no_grad():
                undecoded = _tensors_in(head(head_inputs))
            head.training = False
            outputs.update((f"undecoded{number}", _to_numpy(tensor)) for number, tensor in enumerate(undecoded))
        np.savez(os.path.join(self._folder, "outputs.npz"), **outputs)
        np.savez(os.path.join(self._folder, "layers.npz"), **layers)


def main() -> None:
    """Load the model, then run it for each request. Each answer is None, or the text of an exception."""
    parent = Parent()
    del sys.path[0]  # this script's folder
    repo, path, device, folder = parent.receive()
    enter_repo(repo)

    def answer(function: Any, *arguments: Any) -> None:
        problem = None
        try:
            function(*arguments)
        except Exception as error:
            problem = traceback.format_exception_only(type(error), error)[-1].strip()
        parent.send(problem)

    worker = _Worker(path, device, folder)
    answer(worker.load)
    with suppress(EOFError):
        while True:
            answer(worker.run, *parent.receive())


if __name__ == "__main__":
    main()
