"""Runs one checkpoint in the user's own YOLOv5 code, on request.

It is started as a script, perhaps by an old Python that lacks yolosurgery, so it stands alone and
keeps to Python 3.6. Requests are lines on stdin; arrays travel in files.
"""

import json
import os
import pathlib
import sys
import traceback
from typing import Any, Dict, List


def tensors_in(output: Any) -> List[Any]:
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, (list, tuple)):
        return [tensor for item in output for tensor in tensors_in(item)]
    return [output] if hasattr(output, "numpy") else []


def load(path: str, device: str) -> Any:
    import torch

    if device != "cpu":
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    local = type(pathlib.Path())  # a file from the other operating system names the other class
    vars(pathlib).update(WindowsPath=local, PosixPath=local)
    with open(path, "rb") as stream:
        content = torch.load(stream, map_location="cpu")
    model = (content.get("ema") or content["model"]) if isinstance(content, dict) else content
    while not isinstance(model.model, torch.nn.Sequential):
        model = model.model
    # The repairs that YOLOv5's own loader makes, which we cannot call because it may download things.
    for module in model.modules():
        state = vars(module)
        if isinstance(state.get("grid"), list):
            module.grid = [torch.zeros(1) for _ in module.grid]
            state.setdefault("inplace", True)
            makes_own = hasattr(module, "_make_grid") and module._make_grid.__code__.co_argcount > 2
            if makes_own and "anchor_grid" in module._buffers:
                del module.anchor_grid
                module.anchor_grid = [torch.zeros(1) for _ in module.grid]
        elif isinstance(module, torch.nn.Upsample):
            state.setdefault("recompute_scale_factor", None)
        elif type(module).__name__ == "Hardswish":
            state.setdefault("inplace", False)
    return model.float().eval().to(device)


def run(model: Any, device: str, exchange: str, with_layers: bool) -> None:
    import numpy as np
    import torch

    arrays: Dict[str, Any] = {}

    def keeper(index: int) -> Any:
        def keep(module: Any, inputs: Any, output: Any) -> None:
            if isinstance(output, torch.Tensor) and output.dim() == 4:
                arrays[f"layer{index}"] = output.cpu().numpy().copy()

        return keep

    hooks = [layer.register_forward_hook(keeper(n)) for n, layer in enumerate(model.model)] if with_layers else []
    with torch.no_grad():
        output = model(torch.from_numpy(np.load(os.path.join(exchange, "input.npy"))).to(device))
    for hook in hooks:
        hook.remove()
    arrays.update((f"output{n}", tensor.float().cpu().numpy()) for n, tensor in enumerate(tensors_in(output)))
    np.savez(os.path.join(exchange, "result.npz"), **arrays)


def main() -> None:
    repo, path, device, exchange = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the repo prints is not an answer
    sys.path[0] = repo
    if os.path.exists(os.path.join(repo, "__init__.py")):  # the PyPI package imports itself as `yolov5`
        sys.path.append(os.path.dirname(repo))
    try:
        model = load(path, device)
        print(json.dumps(None), file=answers, flush=True)
        for request in sys.stdin:
            run(model, device, exchange, request.strip() == "layers")
            print(json.dumps(None), file=answers, flush=True)
    except Exception as error:
        problem = traceback.format_exception_only(type(error), error)[-1].strip()
        print(json.dumps(problem), file=answers, flush=True)


if __name__ == "__main__":
    main()
