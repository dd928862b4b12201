"""Runs one checkpoint in the user's own YOLOv5 code, on request.

It is started as a script, perhaps by an old Python that lacks yolosurgery, so it stands alone and
keeps to Python 3.6. Requests are lines on stdin; arrays travel in files. `own_code.py` enters a repo in the same way.
"""

import json
import os
import pathlib
import pickle
import socket
import subprocess
import sys
import traceback
import types
from typing import Any, Dict, List


def tensors_in(output: Any) -> List[Any]:
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, (list, tuple)):
        return [tensor for item in output for tensor in tensors_in(item)]
    return [output] if hasattr(output, "numpy") else []


def _no_network(*arguments: Any, **options: Any) -> Any:
    raise OSError("--repo lets its code download nothing")


class _NoProgram(subprocess.Popen):
    """Whatever is started fails, as a program may. YOLOv5 runs git and pip as it is imported."""

    def __init__(self, args: Any, *arguments: Any, **options: Any) -> None:
        options.update(shell=False, executable=None)
        super().__init__([sys.executable, "-ISc", "raise SystemExit(1)"], *arguments, **options)


def _without_downloads() -> None:
    """For this whole process. It stops what YOLOv5 does by itself, and is no sandbox for hostile code."""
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
        """v6.0 downloads one on import, unless this succeeds."""
        try:
            return open_font(*arguments, **options)
        except OSError:
            return ImageFont.load_default()

    ImageFont.truetype = any_font


def enter(repo: str) -> None:
    import torch  # noqa: F401  # first, since it may run programs to find its libraries

    _without_downloads()
    sys.path.insert(0, repo)
    if os.path.exists(os.path.join(repo, "__init__.py")):  # the PyPI package imports itself as `yolov5`
        sys.path.append(os.path.dirname(repo))


class _Unpickler(pickle.Unpickler):
    """A path may come from the other system, and from Python 3.13, which keeps its class in `pathlib._local`."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return getattr(pathlib, name if name.startswith("Pure") else "Path")
        return super().find_class(module, name)


def unpickled(path: str) -> Any:
    import torch

    module: Any = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)
    with open(path, "rb") as stream:
        return torch.load(stream, map_location="cpu", pickle_module=module)


def _without_tf32() -> None:
    import torch

    backends: Any = torch.backends
    if hasattr(backends.cudnn, "conv"):
        backends.cudnn.conv.fp32_precision = backends.cuda.matmul.fp32_precision = "ieee"
    else:
        backends.cudnn.allow_tf32 = backends.cuda.matmul.allow_tf32 = False


def load(path: str, device: str) -> Any:
    import torch

    content = unpickled(path)
    if device.startswith("cuda"):
        _without_tf32()
    model = (content.get("ema") or content["model"]) if isinstance(content, dict) else content
    while not isinstance(model._modules.get("model"), torch.nn.Sequential):
        model = next(model._modules[key] for key in ("model", "module", "_orig_mod") if key in model._modules)
    # The repairs that YOLOv5's own loader makes, which we cannot call because it may download things.
    for module in model.modules():
        state = vars(module)
        if isinstance(state.get("grid"), list):
            module.grid = [torch.zeros(1) for _ in module.grid]
            state.setdefault("inplace", True)
            makes_own = hasattr(module, "_make_grid") and "anchor_grid" in module._make_grid.__code__.co_varnames
            if makes_own and "anchor_grid" in module._buffers:
                del module.anchor_grid
                module.anchor_grid = [torch.zeros(1) for _ in module.grid]
        elif isinstance(module, torch.nn.Upsample):
            state.setdefault("recompute_scale_factor", None)
        elif type(module).__name__ == "Hardswish":
            state.setdefault("inplace", False)
    return model.float().eval().to(device)


def run(models: Dict[Any, Any], path: str, device: str, exchange: str, wanted: List[str]) -> None:
    """The input's dtype chooses the arithmetic. `models` holds the model in each that has been used."""
    import numpy as np
    import torch

    images = torch.from_numpy(np.load(os.path.join(exchange, "input.npy")))
    images = images.to("cpu" if device == "mps" and images.dtype == torch.float64 else device)
    if str(images.dtype) not in models:
        models[str(images.dtype)] = load(path, str(images.device)).to(images.dtype)
    model = models[str(images.dtype)]
    arrays: Dict[str, Any] = {}
    with np.load(os.path.join(exchange, "handed_on.npz")) as stored:
        handed_on = {int(name): torch.from_numpy(stored[name]).to(images) for name in stored.files}

    def fetched(tensor: Any) -> Any:
        return (tensor if tensor.dtype == torch.float64 else tensor.float()).cpu().numpy().copy()

    def keeper(index: int) -> Any:
        def keep(module: Any, inputs: Any, output: Any) -> Any:
            if isinstance(output, torch.Tensor) and output.dim() == 4:
                arrays[f"layer{index}"] = fetched(output)
            return handed_on.get(index)

        return keep

    hooks = [layer.register_forward_hook(keeper(n)) for n, layer in enumerate(model.model) if "layers" in wanted]
    head, features = model.model[-1], []
    if "undecoded" in wanted:
        hooks.append(head.register_forward_pre_hook(lambda module, inputs: features.extend(inputs[0])))
    try:
        with torch.no_grad():
            output = model(images)
    finally:
        for hook in hooks:
            hook.remove()
    arrays.update((f"output{n}", fetched(tensor)) for n, tensor in enumerate(tensors_in(output)))
    if features:
        head.training = True
        with torch.no_grad():
            arrays.update((f"undecoded{n}", fetched(tensor)) for n, tensor in enumerate(tensors_in(head(features))))
        head.training = False
    np.savez(os.path.join(exchange, "result.npz"), **arrays)


def main() -> None:
    repo, path, device, exchange = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever the repo prints is not an answer
    del sys.path[0]  # this script's folder
    enter(repo)

    def answer(work: Any, *arguments: Any) -> Any:
        result = problem = None
        try:
            result = work(*arguments)
        except Exception as error:
            problem = traceback.format_exception_only(type(error), error)[-1].strip()
        answers.write(json.dumps(problem).encode() + b"\n")
        return result

    models = {"torch.float32": answer(load, path, device)}
    for request in sys.stdin:
        answer(run, models, path, device, exchange, request.split())


if __name__ == "__main__":
    main()
