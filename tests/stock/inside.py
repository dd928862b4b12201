"""The functions that a `Session` calls inside a stock release, and the loop that serves them.

Only that release's code touches the files here, never ours.
"""

import copy
import gc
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
    """Return the decoded predictions or logits, then the mask prototypes if there are any."""
    with torch.no_grad():
        output = model(torch.from_numpy(np.asarray(images, dtype=np.float32)))
    if isinstance(output, torch.Tensor):
        return [output.numpy()]
    return [part.numpy() for part in output[:2] if isinstance(part, torch.Tensor)]


def stored_model(path, prefer_ema=True):
    """Return a file's model as `torch.load` gives it, in fp32 and eval mode."""
    checkpoint = torch.load(path, map_location="cpu")
    if not isinstance(checkpoint, dict):
        return checkpoint.float().eval()
    model = checkpoint["ema"] if prefer_ema and checkpoint.get("ema") else checkpoint["model"]
    return model.float().eval()


def predict(path, inputs, loader="attempt_load"):
    """Load a file with "attempt_load", which fuses it, or with "torch.load", and return its outputs for each batch."""
    model = attempt_load(path, torch.device("cpu")) if loader == "attempt_load" else stored_model(path)
    return [run(model, images) for images in inputs]


def build(config):
    """Return `Model(config)`, undoing its process-wide change of the default activation."""
    default = getattr(models.common.Conv, "default_act", None)
    try:
        return models.yolo.Model(copy.deepcopy(config))
    finally:
        if default is not None:
            models.common.Conv.default_act = default


def rebuild_model(path):
    """Build a new model from the embedded yaml, and load every tensor that fits, as train.py does.

    Returns the model, and the names of the tensors that were left out on either side.
    """
    stored = stored_model(path, prefer_ema=False)
    model = build(stored.yaml)
    saved = stored.state_dict()
    needed = model.state_dict()
    fitting = {key: value for key, value in saved.items() if key in needed and value.shape == needed[key].shape}
    model.load_state_dict(fitting, strict=False)
    left_out = sorted(key for key in {*saved, *needed} - set(fitting) if "anchor_grid" not in key)
    return model, left_out


def rebuild(path, images):
    """Return the tensors that rebuilding leaves out on either side, and what the rebuilt model then computes."""
    model, left_out = rebuild_model(path)
    return left_out, run(model.eval(), images)


def resave(path, output, **options):
    """Save a checkpoint again with these options of `torch.save`, and with a numpy array added."""
    torch.save({**torch.load(path), "scores": np.array([[0.5, 1.5]])}, output, **options)


def register():
    """Make our own block known to the release's yaml parser."""
    importlib.import_module("yolosurgery").register()


def shapes_of_yaml(path):
    """Return the shape of each tensor of the model that the release builds from a yaml."""
    return {key: tuple(value.shape) for key, value in build(path).state_dict().items()}


def save_first_of_ensemble(path, output):
    """Save an Ensemble's first model alone, as our error message advises."""
    torch.save({"model": torch.load(path)["model"][0]}, output)


def save_with_activation(config, name, path, images):
    """Call `save_new_model`, giving each Conv a new activation from utils/activations.py or else from torch."""
    cls = getattr(importlib.import_module("utils.activations"), name, None) or getattr(torch.nn, name)

    takes_channels = not name.endswith(("SiLU", "ish"))

    def replace_activations(model):
        convs = [module for module in model.modules() if type(module).__name__ == "Conv"]
        for conv in convs:
            conv.act = cls(conv.conv.out_channels) if takes_channels else cls()

    return save_new_model(config, path, images, prepare=replace_activations)


def save_new_model(config, path, images, seed=0, prepare=lambda model: None):
    """Build a model, give it realistic BatchNorm statistics, save it, and return what it computes."""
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
    """Return the release's optimizer. Before v6.2 it has no function for that, so this repeats its train.py."""
    helpers = importlib.import_module("utils.torch_utils")
    if hasattr(helpers, "smart_optimizer"):
        return helpers.smart_optimizer(model, name, 0.01, 0.9, 5e-4)
    trained = [module for module in model.modules() if isinstance(getattr(module, "weight", None), torch.nn.Parameter)]
    norms = [module.weight for module in trained if isinstance(module, torch.nn.BatchNorm2d)]
    weights = [module.weight for module in trained if not isinstance(module, torch.nn.BatchNorm2d)]
    biases = [module.bias for module in trained if module.bias is not None]
    groups = [{"params": norms}, {"params": weights, "weight_decay": 5e-4}, {"params": biases}]
    settings = {"momentum": 0.9, "nesterov": True} if name == "SGD" else {}
    return getattr(torch.optim, name)(groups, lr=0.01, **settings)


def step(model, optimizer, seed=0):
    """Take one training step on seeded noise, towards seeded targets."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(2, 3, 64, 64, generator=generator, dtype=next(model.parameters()).dtype)
    maps = model.train()(images)
    loss = sum((level - torch.randn(level.shape, generator=generator)).pow(2).mean() for level in maps)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def gradients(path, images):
    """Return the gradients of one training pass, under a loss that is the same for any layout of the raw maps."""
    model = stored_model(path).float().train().requires_grad_(True)
    maps = model(torch.from_numpy(images))
    loss = sum(level.sigmoid().mean() for level in maps)
    loss.backward()
    return {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}


def resume(path, name="SGD"):
    """Restore a run as `train.py --resume` does, and return the checkpoint, the model and the optimizer."""
    checkpoint = torch.load(path, map_location="cpu")
    model, left_out = rebuild_model(path)
    assert not left_out, left_out
    optimizer = optimizer_for(model, name)
    if checkpoint["optimizer"] is not None:
        optimizer.load_state_dict(checkpoint["optimizer"])
    if checkpoint.get("ema"):
        copy.deepcopy(model).load_state_dict(checkpoint["ema"].float().state_dict())  # strict, as in train.py
    return checkpoint, model, optimizer


def resume_and_step(path, output, name="SGD"):
    """Resume a run, take one step, and save the result to `output`."""
    checkpoint, model, optimizer = resume(path, name)
    step(model, optimizer)
    torch.save({**checkpoint, "model": model, "optimizer": optimizer.state_dict()}, output)


def start_training(path, output, name):
    """Take one step with a new optimizer of the class `name`, and save the run to `output`."""
    checkpoint = torch.load(path, map_location="cpu")
    model, _ = rebuild_model(path)
    optimizer = optimizer_for(model, name)
    step(model, optimizer, seed=1)
    torch.save({**checkpoint, "epoch": 0, "model": model, "optimizer": optimizer.state_dict()}, output)


def copy_weights_into_state(path, name):
    """Set each parameter's optimizer state in the file to the parameter itself, or its square for a second moment."""
    checkpoint, _, optimizer = resume(path, name)
    for parameter, state in optimizer.state.items():
        for key in state.keys() - {"step"}:
            state[key] = parameter.detach() ** 2 if key == "exp_avg_sq" else parameter.detach().clone()
    torch.save({**checkpoint, "optimizer": optimizer.state_dict()}, path)


def default_training_options():
    """Return train.py's defaults. The PyPI package has options that a checkpoint from the repository lacks."""
    sys.argv[1:] = []
    train = importlib.import_module("yolov5.train" if "yolov5" in sys.modules else "train")
    return {key: value for key, value in vars(train.parse_opt(True)).items() if not isinstance(value, os.PathLike)}


def validation_image(path, size):
    """Return an image in RGB, as val.py's loader scales it."""
    loader = importlib.import_module("utils.dataloaders").LoadImagesAndLabels
    state = {"ims": [None], "im_files": [path], "npy_files": [pathlib.Path("absent.npy")], "augment": False}
    bgr = loader.load_image(types.SimpleNamespace(img_size=size, **state), 0)[0]
    return bgr[..., ::-1]


def trace_to_onnx(path, output):
    """Export a file to ONNX by tracing the release's own forward pass."""
    model = attempt_load(path, torch.device("cpu"))
    torch.onnx.export(model, (torch.zeros(1, 3, 64, 64),), output, input_names=["images"], dynamo=False)


def training_state(path, name="SGD"):
    """Return each parameter's value and optimizer state as the release restores them, by the parameter's name."""
    _, model, optimizer = resume(path, name)
    result = {}
    for parameter_name, parameter in model.named_parameters():
        state = {key: np.asarray(value) for key, value in optimizer.state[parameter].items()}
        result[parameter_name] = {"value": parameter.detach().numpy(), **state}
    return result


def _run_script_and_exit(script, arguments, cwd, log):
    """Run a script in a forked child, with its output sent to `log`. Never returns."""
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


def run_script(script, arguments, cwd):
    """Run a script in a fork of this process, which saves importing everything again. Returns its status and log."""
    with tempfile.TemporaryFile("w+") as log:
        child = os.fork()
        if child == 0:
            _run_script_and_exit(script, arguments, cwd, log)
        _, status = os.waitpid(child, 0)
        log.seek(0)
        return status, log.read()


def _avoid_wasted_time():
    """Turn off work that affects no result."""
    # It copies and profiles each model that is built or fused, only to log the FLOPs. That is half of a `predict`.
    models.yolo.model_info = lambda *arguments, **options: None
    # The libraries' many objects live until exit, so the collector need not visit them.
    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()


def serve():
    """Answer each pickled (function, arguments, options) on stdin with (succeeded, result or traceback)."""
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    _avoid_wasted_time()
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    answers = os.fdopen(int(os.environ["ANSWERS_FD"]), "wb")
    while sys.stdin.buffer.peek(1):
        dotted_name, arguments, options = pickle.load(sys.stdin.buffer)
        module_name, _, function_name = dotted_name.rpartition(".")
        try:
            function = getattr(importlib.import_module(module_name), function_name)
            answer = (True, function(*arguments, **options))
        except Exception:
            answer = (False, traceback.format_exc())
        pickle.dump(answer, answers, protocol=4)
        answers.flush()


if __name__ == "__main__":
    serve()
