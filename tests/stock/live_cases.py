"""`yolosurgery.rewrite` on a release's own classes. Each case runs inside that release and asserts there."""

import copy
import importlib

import inside
import models.common
import pytest
import torch

import yolosurgery

IMAGES = torch.rand(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))


def start_training(path):
    """Return the model, EMA and optimizer of a run that has taken one step."""
    model, _ = inside.rebuild_model(path)
    model.train()
    optimizer = inside.optimizer_for(model)
    ema = importlib.import_module("utils.torch_utils").ModelEMA(model)
    inside.step(model, optimizer)
    ema.update(model)
    return model, ema, optimizer


def parameter_ids(optimizer):
    """Return the identity of each parameter, in the optimizer's groups."""
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def snapshot(model, ema, optimizer):
    """Return all that a rewrite that fails must leave as it was."""
    modules = [
        (id(module), module.training, vars(module).get("i"), str(vars(module).get("f")))
        for network in (model, ema.ema)
        for module in network.modules()
    ]
    description = copy.deepcopy((model.yaml, model.save, model.names))
    return modules, parameter_ids(optimizer), set(map(id, optimizer.state)), description


def frozen_layers(model):
    """Return the numbers of the layers that have a frozen parameter."""
    return [
        index
        for index, layer in enumerate(model.model)
        if any(not parameter.requires_grad for parameter in layer.parameters())
    ]


def predict_with_copy(model):
    """Return the model's predictions, leaving its training mode and cached grids alone."""
    return inside.run(copy.deepcopy(model).eval(), IMAGES)[0]


def assert_still_training(model, ema):
    assert all(module.training for module in model.modules())
    assert not any(parameter.requires_grad for parameter in ema.ema.parameters())


def assert_groups_are_the_releases(model, optimizer):
    assert parameter_ids(optimizer) == parameter_ids(inside.optimizer_for(model))


def assert_yaml_describes(model):
    inside.build(model.yaml).load_state_dict(model.state_dict())  # strict


def training_goes_on(path):
    """A rewrite in the middle of a run keeps the modes, frozen layers, optimizer groups, scheduler and RNG."""
    model, ema, optimizer = start_training(path)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
    model.model[4].requires_grad_(False)
    untouched = model.model[1]
    running_mean = untouched.bn.running_mean.clone()
    expected = predict_with_copy(model)
    random_state = torch.get_rng_state()

    report = yolosurgery.rewrite(model, stem="focus", c3="full", upsample="deconv", ema=ema, optimizer=optimizer)

    assert report.parity.whole_model
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.model[1] is untouched
    assert torch.equal(untouched.bn.running_mean, running_mean)
    assert type(model.model[0]) is models.common.Focus
    assert type(model.model[3]) is models.common.Bottleneck
    assert_still_training(model, ema)
    assert not any(module.training for module in ema.ema.modules())
    assert frozen_layers(model) == [6, 7, 8]
    assert abs(predict_with_copy(model) - expected).max() < 0.05
    assert_groups_are_the_releases(model, optimizer)

    weight_before = model.model[2].conv.weight.clone()
    inside.step(model, optimizer)
    scheduler.step()
    ema.update(model)
    assert not torch.equal(model.model[2].conv.weight, weight_before)
    assert optimizer.param_groups[1]["lr"] == 0.005
    assert_yaml_describes(model)


def another_architecture(path):
    """`cfg=` grows a model in the middle of a run, and refuses to shrink it."""
    model, ema, optimizer = start_training(path)
    config = copy.deepcopy(model.yaml)
    before = snapshot(model, ema, optimizer)
    random_state = torch.get_rng_state()
    with pytest.raises(yolosurgery.RequestError, match="allow_lossy=True"):
        yolosurgery.rewrite(model, cfg={**config, "width_multiple": 0.5}, ema=ema, optimizer=optimizer)
    assert snapshot(model, ema, optimizer) == before

    config["backbone"][3][1] = 3  # the repeats of a C3
    config["width_multiple"] = 1.5
    report = yolosurgery.rewrite(model, cfg=config, ema=ema, optimizer=optimizer)
    assert report.changes[0].exact
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_still_training(model, ema)
    assert_groups_are_the_releases(model, optimizer)

    inside.step(model, optimizer)
    ema.update(model)
    assert model.model[3].m[2].cv2.bn.weight.all()
    assert_yaml_describes(model)


def failure_changes_nothing(path):
    """A refused request and a failed parity check are both undone."""
    model, ema, optimizer = start_training(path)
    before = snapshot(model, ema, optimizer)
    with pytest.raises(yolosurgery.RequestError, match="no class"):
        yolosurgery.rewrite(model, c3="full", classes="unicorn", ema=ema, optimizer=optimizer)
    assert snapshot(model, ema, optimizer) == before

    stock_forward = models.common.Focus.forward
    models.common.Focus.forward = lambda self, x: stock_forward(self, x.flip(1))  # as a fork might change it
    try:
        with pytest.raises(yolosurgery.ParityError, match="layer 0"):
            yolosurgery.rewrite(model, stem="focus", c3="full", ema=ema, optimizer=optimizer)
    finally:
        models.common.Focus.forward = stock_forward
    assert snapshot(model, ema, optimizer) == before
    inside.step(model, optimizer)


def dtypes_are_kept(path):
    """New tensors get the model's dtype."""
    for dtype in (torch.float16, torch.float64):
        model = inside.stored_model(path).to(dtype)
        yolosurgery.rewrite(model, stem="conv2-3", c3="full")
        assert {tensor.dtype for tensor in model.state_dict().values()} == {dtype, torch.int64}


def nothing_is_left_behind(path):
    """A rewrite refuses to run without the optimizer or the EMA, unless it is told that there is none."""
    model, ema, optimizer = start_training(path)
    for is_training in (True, False):
        model.train(is_training)
        before = snapshot(model, ema, optimizer)
        with pytest.raises(yolosurgery.RequestError, match="optimizer=None"):
            yolosurgery.rewrite(model, c3="full", ema=ema)
        with pytest.raises(yolosurgery.RequestError, match="ema=None"):
            yolosurgery.rewrite(model, act="relu", allow_lossy=True, optimizer=optimizer)
        assert snapshot(model, ema, optimizer) == before
    assert yolosurgery.rewrite(model.train(), spp="sppf", ema=ema).changes  # no parameter is replaced
    assert yolosurgery.rewrite(model, c3="full", ema=None, optimizer=None).changes


def one_class_in_training(path):
    """With one class left, the EMA keeps its scores, and the model that trains scores that class as 1."""
    model, ema, optimizer = start_training(path)
    expected = inside.run(ema.ema, IMAGES)[0]
    head = model.model[-1]
    momentum = optimizer.state[head.m[0].bias]["momentum_buffer"].view(head.na, -1)

    report = yolosurgery.rewrite(model, classes=[2], ema=ema, optimizer=optimizer)

    assert any("ComputeLoss" in note for note in report.notes)
    assert abs(inside.run(ema.ema, IMAGES)[0] - expected[..., [0, 1, 2, 3, 4, 7]]).max() < 1e-3
    assert predict_with_copy(model)[..., 5].min() > 0.9999
    carried = optimizer.state[model.model[-1].m[0].bias]["momentum_buffer"].view(head.na, 6)
    assert torch.equal(carried[:, :5], momentum[:, :5])
    assert not carried[:, 5].any()


def the_hub_wrapper(path, photo, output):
    """What `torch.hub.load` returns can be rewritten, verified and saved."""
    wrapper = models.common.AutoShape(models.common.DetectMultiBackend(path, fuse=True))
    before = wrapper(photo, size=320).pandas().xyxy[0]
    yolosurgery.rewrite(wrapper, stem="focus", c3="full", classes="bus,person")
    after = wrapper(photo, size=320).pandas().xyxy[0]
    kept = before[before["name"].isin(["bus", "person"])]
    assert len(kept) > 2
    assert list(after["name"])[: len(kept)] == list(kept["name"])
    assert yolosurgery.verify(wrapper, wrapper, imgsz=128).passed
    yolosurgery.save(wrapper, output)
    assert len(inside.attempt_load(output, torch.device("cpu"))(IMAGES)) == 2, "val.py needs the raw maps too"


def an_untrained_model(config):
    """A model that was only just built is rewritten, but no whole-model parity is claimed for it."""
    model = inside.build(config)
    report = yolosurgery.rewrite(model, stem="conv", c3="full", optimizer=None)
    assert not report.parity.whole_model
    assert type(model.model[0]) is models.common.Conv


def a_class_that_the_repo_lacks(path):
    """A rewrite is refused if the release has no class for its result."""
    with pytest.raises(yolosurgery.RequestError, match="has no SPPF"):
        yolosurgery.rewrite(inside.stored_model(path), spp="sppf")


def saving_and_verifying_a_live_model(path, output):
    """A fused model that was rewritten in memory computes the same once it is saved."""
    model = inside.attempt_load(path, torch.device("cpu"))
    yolosurgery.rewrite(model, stem="focus")
    yolosurgery.save(model, output)
    (reloaded_outputs,) = inside.predict(output, [IMAGES])
    assert abs(reloaded_outputs[0] - inside.run(model, IMAGES)[0]).max() < 0.05
    assert yolosurgery.verify(model, output, imgsz=128).passed
    assert yolosurgery.verify(path, output, imgsz=128).passed


def recovery_in_training(path, photos):
    """A recovery in the middle of a run is undone if it fails, and otherwise leaves the run able to go on."""

    def fail_at_once(*_):
        pytest.fail("it began")

    def raise_in_distillation(done, total, stage):
        if "distil" in stage:
            raise ZeroDivisionError

    model, ema, optimizer = start_training(path)
    inside.run(ema.ema, IMAGES)  # as a validation does, which fills the cached grids
    options = {"act": "relu", "prune": 0.2, "recover": photos, "imgsz": 64, "steps": 3, "batch": 4}
    before = snapshot(model, ema, optimizer)
    with pytest.raises(yolosurgery.RequestError, match="optimizer=None"):
        yolosurgery.rewrite(model, ema=ema, progress=fail_at_once, **options)
    with pytest.raises(ZeroDivisionError):
        yolosurgery.rewrite(model, ema=ema, optimizer=optimizer, progress=raise_in_distillation, **options)
    assert snapshot(model, ema, optimizer) == before

    model.model[1].requires_grad_(False)
    other = torch.nn.Parameter(torch.ones(1))  # of the user's loss, say
    optimizer.add_param_group({"params": [other]})
    optimizer.state[other] = {"momentum_buffer": torch.ones(1)}
    recovery = yolosurgery.rewrite(model, ema=ema, optimizer=optimizer, **options).recovery

    assert recovery.after.score > recovery.before.score + 0.1
    assert list(map(id, optimizer.state)) == [id(other)]
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), ema.ema.parameters(), strict=True))
    assert_still_training(model, ema)
    assert frozen_layers(model) == [1]
    model_groups = parameter_ids(optimizer)[:-1]
    assert set().union(*model_groups) == set(map(id, model.parameters()))
    inside.step(model, optimizer)
    ema.update(model)
    assert_yaml_describes(model)
