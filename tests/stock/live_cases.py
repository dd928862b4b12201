"""`yolosurgery.rewrite` on a release's own classes. Each case runs inside that release and asserts there."""

import copy
import importlib

import inside
import models.common
import pytest
import torch

import yolosurgery

IMAGES = torch.rand(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))


def training_set_up(path):
    model = inside.rebuilt(path)[0].train()
    optimizer, ema = inside.optimizer_for(model), importlib.import_module("utils.torch_utils").ModelEMA(model)
    inside.step(model, optimizer)
    ema.update(model)
    return model, ema, optimizer


def snapshot(model, ema, optimizer):
    modules = [
        (id(m), m.training, vars(m).get("i"), str(vars(m).get("f"))) for net in (model, ema.ema) for m in net.modules()
    ]
    groups = [[id(p) for p in group["params"]] for group in optimizer.param_groups]
    return modules, groups, set(map(id, optimizer.state)), copy.deepcopy((model.yaml, model.save, model.names))


def training_goes_on(path):
    model, ema, optimizer = training_set_up(path)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)
    model.model[4].requires_grad_(False)
    untouched, statistics = model.model[1], model.model[1].bn.running_mean.clone()
    expected, random_state = inside.run(copy.deepcopy(model).eval(), IMAGES), torch.get_rng_state()

    report = yolosurgery.rewrite(model, stem="focus", c3="full", upsample="deconv", ema=ema, optimizer=optimizer)

    assert report.parity.whole_model and torch.equal(torch.get_rng_state(), random_state)
    assert model.model[1] is untouched and torch.equal(untouched.bn.running_mean, statistics)
    assert type(model.model[0]) is models.common.Focus and type(model.model[3]) is models.common.Bottleneck
    assert all(m.training for m in model.modules()) and not any(m.training for m in ema.ema.modules())
    assert [n for n, layer in enumerate(model.model) if any(not p.requires_grad for p in layer.parameters())] == [
        6,
        7,
        8,
    ]
    assert not any(parameter.requires_grad for parameter in ema.ema.parameters())
    assert abs(inside.run(copy.deepcopy(model).eval(), IMAGES)[0] - expected[0]).max() < 0.05
    fresh = inside.optimizer_for(model)
    for ours, theirs in zip(optimizer.param_groups, fresh.param_groups, strict=True):
        assert list(map(id, ours["params"])) == list(map(id, theirs["params"]))
    before = model.model[2].conv.weight.clone()
    inside.step(model, optimizer)
    scheduler.step()
    ema.update(model)
    assert not torch.equal(model.model[2].conv.weight, before) and optimizer.param_groups[1]["lr"] == 0.005
    inside.build(model.yaml).load_state_dict(model.state_dict())


def another_architecture(path):
    parts = model, ema, optimizer = training_set_up(path)
    config, before, random_state = copy.deepcopy(model.yaml), snapshot(*parts), torch.get_rng_state()
    with pytest.raises(yolosurgery.RequestError, match="allow_lossy=True"):
        yolosurgery.rewrite(model, cfg={**config, "width_multiple": 0.5}, ema=ema, optimizer=optimizer)
    assert snapshot(*parts) == before
    config["backbone"][3][1], config["width_multiple"] = 3, 1.5
    report = yolosurgery.rewrite(model, cfg=config, ema=ema, optimizer=optimizer)
    assert report.changes[0].exact and torch.equal(torch.get_rng_state(), random_state)
    assert all(m.training for m in model.modules()) and not any(p.requires_grad for p in ema.ema.parameters())
    for ours, theirs in zip(optimizer.param_groups, inside.optimizer_for(model).param_groups, strict=True):
        assert list(map(id, ours["params"])) == list(map(id, theirs["params"]))
    inside.step(model, optimizer)
    ema.update(model)
    assert model.model[3].m[2].cv2.bn.weight.all()
    inside.build(model.yaml).load_state_dict(model.state_dict())


def failure_changes_nothing(path):
    parts = training_set_up(path)
    model, ema, optimizer = parts
    before, forward = snapshot(*parts), models.common.Focus.forward
    with pytest.raises(yolosurgery.RequestError, match="no class"):
        yolosurgery.rewrite(model, c3="full", classes="unicorn", ema=ema, optimizer=optimizer)
    assert snapshot(*parts) == before
    models.common.Focus.forward = lambda self, x: forward(self, x.flip(1))  # a fork's own idea of Focus
    try:
        with pytest.raises(yolosurgery.ParityError, match="layer 0"):
            yolosurgery.rewrite(model, stem="focus", c3="full", ema=ema, optimizer=optimizer)
    finally:
        models.common.Focus.forward = forward
    assert snapshot(*parts) == before
    inside.step(model, optimizer)


def dtypes_are_kept(path):
    for dtype in (torch.float16, torch.float64):
        model = inside.stored_model(path).to(dtype)
        yolosurgery.rewrite(model, stem="conv2-3", c3="full")
        assert {tensor.dtype for tensor in model.state_dict().values()} == {dtype, torch.int64}


def nothing_is_left_behind(path):
    parts = model, ema, optimizer = training_set_up(path)
    for is_training in (True, False):
        before = snapshot(model.train(is_training), ema, optimizer)
        with pytest.raises(yolosurgery.RequestError, match="optimizer=None"):
            yolosurgery.rewrite(model, c3="full", ema=ema)
        with pytest.raises(yolosurgery.RequestError, match="ema=None"):
            yolosurgery.rewrite(model, act="relu", allow_lossy=True, optimizer=optimizer)
        assert snapshot(*parts) == before
    assert yolosurgery.rewrite(model.train(), spp="sppf", ema=ema).changes  # no parameter is replaced
    assert yolosurgery.rewrite(model, c3="full", ema=None, optimizer=None).changes


def one_class_in_training(path):
    model, ema, optimizer = training_set_up(path)
    expected, head = inside.run(ema.ema, IMAGES)[0], model.model[-1]
    momentum = optimizer.state[head.m[0].bias]["momentum_buffer"].view(head.na, -1)
    report = yolosurgery.rewrite(model, classes=[2], ema=ema, optimizer=optimizer)
    assert any("ComputeLoss" in note for note in report.notes)
    assert abs(inside.run(ema.ema, IMAGES)[0] - expected[..., [0, 1, 2, 3, 4, 7]]).max() < 1e-3
    assert inside.run(copy.deepcopy(model).eval(), IMAGES)[0][..., 5].min() > 0.9999
    carried = optimizer.state[model.model[-1].m[0].bias]["momentum_buffer"].view(head.na, 6)
    assert torch.equal(carried[:, :5], momentum[:, :5]) and not carried[:, 5].any()


def the_hub_wrapper(path, photo, output):
    wrapper = models.common.AutoShape(models.common.DetectMultiBackend(path, fuse=True))
    before = wrapper(photo, size=320).pandas().xyxy[0]
    yolosurgery.rewrite(wrapper, stem="focus", c3="full", classes="bus,person")
    after = wrapper(photo, size=320).pandas().xyxy[0]
    kept = before[before["name"].isin(["bus", "person"])]
    assert len(kept) > 2 and list(after["name"])[: len(kept)] == list(kept["name"])
    assert yolosurgery.verify(wrapper, wrapper, imgsz=128).passed
    yolosurgery.save(wrapper, output)
    assert len(inside.attempt_load(output, torch.device("cpu"))(IMAGES)) == 2, "val.py needs the raw maps too"


def an_untrained_model(config):
    model = inside.build(config)
    assert not yolosurgery.rewrite(model, stem="conv", c3="full", optimizer=None).parity.whole_model
    assert type(model.model[0]) is models.common.Conv


def a_class_that_the_repo_lacks(path):
    with pytest.raises(yolosurgery.RequestError, match="has no SPPF"):
        yolosurgery.rewrite(inside.stored_model(path), spp="sppf")


def saving_and_verifying_a_live_model(path, output):
    model = inside.attempt_load(path, torch.device("cpu"))
    yolosurgery.rewrite(model, stem="focus")
    yolosurgery.save(model, output)
    assert abs(inside.predict(output, [IMAGES])[0][0] - inside.run(model, IMAGES)[0]).max() < 0.05
    assert yolosurgery.verify(model, output, imgsz=128).passed and yolosurgery.verify(path, output, imgsz=128).passed


def recovery_in_training(path, photos):
    parts = model, ema, optimizer = training_set_up(path)
    inside.run(ema.ema, IMAGES)  # as a validation does, which fills the cached grids
    options = {"act": "relu", "prune": 0.2, "recover": photos, "imgsz": 64, "steps": 3, "batch": 4}
    before = snapshot(*parts)
    with pytest.raises(yolosurgery.RequestError, match="optimizer=None"):
        yolosurgery.rewrite(model, ema=ema, progress=lambda *_: pytest.fail("it began"), **options)
    with pytest.raises(ZeroDivisionError):
        yolosurgery.rewrite(
            model,
            ema=ema,
            optimizer=optimizer,
            progress=lambda done, total, doing: 1 / ("distil" not in doing),
            **options,
        )
    assert snapshot(*parts) == before
    model.model[1].requires_grad_(False)
    other = torch.nn.Parameter(torch.ones(1))  # of the user's loss, say
    optimizer.add_param_group({"params": [other]})
    optimizer.state[other] = {"momentum_buffer": torch.ones(1)}
    recovery = yolosurgery.rewrite(model, ema=ema, optimizer=optimizer, **options).recovery
    assert recovery.after.score > recovery.before.score + 0.1 and list(map(id, optimizer.state)) == [id(other)]
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), ema.ema.parameters(), strict=True))
    assert all(m.training for m in model.modules()) and not any(p.requires_grad for p in ema.ema.parameters())
    assert [n for n, layer in enumerate(model.model) if any(not p.requires_grad for p in layer.parameters())] == [1]
    assert {id(p) for group in optimizer.param_groups[:-1] for p in group["params"]} == set(map(id, model.parameters()))
    inside.step(model, optimizer)
    ema.update(model)
    inside.build(model.yaml).load_state_dict(model.state_dict())
