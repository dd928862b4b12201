"""Runs inside a stock release. Only that release's code touches the files here, never ours."""

import copy
import importlib
import logging
import os
import pathlib
import pickle
import runpy
import sys
import tempfile
import traceback
import types

import models.common
import models.yolo
import numpy as np
import torch

attempt_load = getattr(importlib.import_module("models.experimental"), "attempt_load", None)  # v1.0 has none


def run(model, images):
    """The decoded predictions or logits, then the mask prototypes if there are any."""
    with torch.no_grad():
        output = model(torch.from_numpy(np.asarray(images, dtype=np.float32)))
    if isinstance(output, torch.Tensor):
        return [output.numpy()]
    return [part.numpy() for part in output[:2] if isinstance(part, torch.Tensor)]


def stored_model(path, prefer_ema=True):
    checkpoint = torch.load(path, map_location="cpu")
    if not isinstance(checkpoint, dict):
        return checkpoint.float().eval()
    return ((prefer_ema and checkpoint.get("ema")) or checkpoint["model"]).float().eval()


def predict(path, inputs, loader="attempt_load"):
    model = attempt_load(path, torch.device("cpu")) if loader == "attempt_load" else stored_model(path)
    return [run(model, images) for images in inputs]


def build(config):
    """Model(config), undoing its process-wide change of the default activation."""
    default = getattr(models.common.Conv, "default_act", None)
    try:
        return models.yolo.Model(copy.deepcopy(config))
    finally:
        if default is not None:
            models.common.Conv.default_act = default


def rebuilt(path):
    """As train.py does: a new model from the embedded yaml, given every tensor that fits."""
    stored = stored_model(path, prefer_ema=False)
    model = build(stored.yaml)
    have, want = stored.state_dict(), model.state_dict()
    fitting = {key: value for key, value in have.items() if key in want and value.shape == want[key].shape}
    model.load_state_dict(fitting, strict=False)
    return model, sorted(key for key in {*have, *want} - set(fitting) if "anchor_grid" not in key)


def rebuild(path, images):
    """The tensors left out on either side, and what the rebuilt model then computes."""
    model, left_out = rebuilt(path)
    return left_out, run(model.eval(), images)


def resave(path, output, **options):
    torch.save({**torch.load(path), "scores": np.array([[0.5, 1.5]])}, output, **options)


def register():
    importlib.import_module("yolosurgery").register()


def shapes_of_yaml(path):
    return {key: tuple(value.shape) for key, value in build(path).state_dict().items()}


def save_first_of_ensemble(path, output):
    torch.save({"model": torch.load(path)["model"][0]}, output)


def save_with_activation(config, name, path, images):
    """Each Conv gets one of its own, from utils/activations.py or else from torch."""
    cls = getattr(importlib.import_module("utils.activations"), name, None) or getattr(torch.nn, name)

    def replace(model):
        for conv in [part for part in model.modules() if type(part).__name__ == "Conv"]:
            conv.act = cls() if name.endswith(("SiLU", "ish")) else cls(conv.conv.out_channels)

    return save_new_model(config, path, images, prepare=replace)


def save_new_model(config, path, images, seed=0, prepare=lambda model: None):
    """Build a model, give it live BatchNorm statistics, save it, and return what it computes."""
    torch.manual_seed(seed)
    with torch.no_grad():
        model = build(config)
        prepare(model)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 0.5
                module.weight.uniform_(0.4, 0.9)
                module.bias.normal_(0.5, 0.2)
        for _ in range(8):
            model.train()(torch.rand(4, *images.shape[1:]))
    torch.save({"model": model.eval(), "epoch": -1, "optimizer": None}, path)
    return run(model, images)


def optimizer_for(model, name="SGD"):
    """The release's own where it has a function for it; before v6.2, the groups that its train.py makes."""
    helpers = importlib.import_module("utils.torch_utils")
    if hasattr(helpers, "smart_optimizer"):
        return helpers.smart_optimizer(model, name, 0.01, 0.9, 5e-4)
    trained = [module for module in model.modules() if isinstance(getattr(module, "weight", None), torch.nn.Parameter)]
    norms = [module.weight for module in trained if isinstance(module, torch.nn.BatchNorm2d)]
    weights = [module.weight for module in trained if not isinstance(module, torch.nn.BatchNorm2d)]
    biases = [module.bias for module in trained if module.bias is not None]
    groups = [{"params": norms}, {"params": weights, "weight_decay": 5e-4}, {"params": biases}]
    return getattr(torch.optim, name)(groups, lr=0.01, **({"momentum": 0.9, "nesterov": True} if name == "SGD" else {}))


def step(model, optimizer, seed=0):
    generator = torch.Generator().manual_seed(seed)
    maps = model.train()(torch.rand(2, 3, 64, 64, generator=generator, dtype=next(model.parameters()).dtype))
    loss = sum((level - torch.randn(level.shape, generator=generator)).pow(2).mean() for level in maps)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def gradients(path, images):
    """Of one training pass, under a loss that any layout of the raw maps gives alike."""
    model = stored_model(path).float().train().requires_grad_(True)
    sum(level.sigmoid().mean() for level in model(torch.from_numpy(images))).backward()
    return {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}


def resumed(path, name="SGD"):
    checkpoint = torch.load(path, map_location="cpu")
    model, left_out = rebuilt(path)
    assert not left_out, left_out
    optimizer = optimizer_for(model, name)
    if checkpoint["optimizer"] is not None:
        optimizer.load_state_dict(checkpoint["optimizer"])
    if checkpoint.get("ema"):
        copy.deepcopy(model).load_state_dict(checkpoint["ema"].float().state_dict())  # strict, as in train.py
    return checkpoint, model, optimizer


def resume_and_step(path, output, name="SGD"):
    checkpoint, model, optimizer = resumed(path, name)
    step(model, optimizer)
    torch.save({**checkpoint, "model": model, "optimizer": optimizer.state_dict()}, output)


def start_training(path, output, name):
    """`path` after one step with a new optimizer of that kind."""
    checkpoint = torch.load(path, map_location="cpu")
    model, _ = rebuilt(path)
    optimizer = optimizer_for(model, name)
    step(model, optimizer, seed=1)
    torch.save({**checkpoint, "epoch": 0, "model": model, "optimizer": optimizer.state_dict()}, output)


def copy_weights_into_state(path, name):
    checkpoint, model, optimizer = resumed(path, name)
    for parameter, state in optimizer.state.items():
        for key in state.keys() - {"step"}:
            state[key] = parameter.detach() ** 2 if key == "exp_avg_sq" else parameter.detach().clone()
    torch.save({**checkpoint, "optimizer": optimizer.state_dict()}, path)


def default_training_options():
    """The PyPI package has options of its own, which a checkpoint from the repository lacks."""
    sys.argv[1:] = []
    train = importlib.import_module("yolov5.train" if "yolov5" in sys.modules else "train")
    return {key: value for key, value in vars(train.parse_opt(True)).items() if not isinstance(value, os.PathLike)}


def validation_image(path, size):
    """RGB, as val.py's loader scales it."""
    loader = importlib.import_module("utils.dataloaders").LoadImagesAndLabels
    state = {"ims": [None], "im_files": [path], "npy_files": [pathlib.Path("absent.npy")], "augment": False}
    return loader.load_image(types.SimpleNamespace(img_size=size, **state), 0)[0][..., ::-1]


def trace_to_onnx(path, output):
    model = attempt_load(path, torch.device("cpu"))
    torch.onnx.export(model, (torch.zeros(1, 3, 64, 64),), output, input_names=["images"], dynamo=False)


def training_state(path, name="SGD"):
    """For each parameter's name, its value and its optimizer state, as the release restores them."""
    _, model, optimizer = resumed(path, name)
    return {
        key: {"value": parameter.detach().numpy(), **{k: np.asarray(v) for k, v in optimizer.state[parameter].items()}}
        for key, parameter in model.named_parameters()
    }


def run_script(script, arguments, cwd):
    """In a fork of this process, which saves importing everything again. Gives its status, and what it printed."""
    with tempfile.TemporaryFile("w+") as log:
        if (child := os.fork()) == 0:
            status = 1
            try:
                os.chdir(cwd)
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                logging.disable(logging.NOTSET)
                sys.argv = [script, *arguments]
                runpy.run_path(script, run_name="__main__")
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(status)
        status = os.waitpid(child, 0)[1]
        log.seek(0)
        return status, log.read()


def serve():
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    answers = os.fdopen(int(os.environ["ANSWERS_FD"]), "wb")
    while sys.stdin.buffer.peek(1):
        function, arguments, options = pickle.load(sys.stdin.buffer)
        module, _, name = function.rpartition(".")
        try:
            answer = True, getattr(importlib.import_module(module), name)(*arguments, **options)
        except Exception:
            answer = False, traceback.format_exc()
        pickle.dump(answer, answers, protocol=4)
        answers.flush()


if __name__ == "__main__":
    serve()
