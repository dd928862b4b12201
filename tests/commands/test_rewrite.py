import sys

import pytest
import torch

import yolosurgery
from tests import material, tiny
from yolosurgery import RequestError
from yolosurgery.data.probes import sample_photos
from yolosurgery.model.copies import eval_copy


@pytest.mark.parametrize("name", ["v6.0", None])
@pytest.mark.parametrize("case", ["training_goes_on", "failure_changes_nothing", "dtypes_are_kept"])
def test_in_a_training_repo(shared, yolov5, name, case):
    assert yolov5(name).call(f"live_cases.{case}", shared(material.YOLOV5N)) is None


@pytest.mark.parametrize("case", ["nothing_is_left_behind", "one_class_in_training"])
def test_the_rest_of_the_training_set_up(small, yolov5, case):
    assert yolov5().call(f"live_cases.{case}", small) is None


def test_a_compiled_model_is_never_compared_with_itself():
    model = tiny.model()
    other = tiny.model()
    model.compile(backend="eager")
    other.forward = torch.compile(other.forward, backend="eager")
    for compiled in (model, other):
        with pytest.raises(RequestError, match="compile"):
            yolosurgery.rewrite(compiled, stem="conv")
    copy = eval_copy(model)
    copy.model[-1].stride = copy.model[-1].stride * 2
    assert not torch.equal(copy(tiny.images())[0], model.forward(tiny.images())[0])


def frozen_as_train_py_does(model, layers):
    for index, layer in enumerate(model.model):
        layer.requires_grad_(index not in layers)
    return model


def frozen(model):
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]


@pytest.mark.parametrize("layers", [range(4), range(7), [4, 5]], ids=str)
@pytest.mark.slow
def test_a_resumed_run_freezes_the_same_parameters(saved, converted, layers):
    options = {"stem": "conv2-3", "c3": "full", "spp": "pool3", "upsample": "deconv"}
    model = frozen_as_train_py_does(tiny.model(), layers)
    yolosurgery.rewrite(model, **options)
    resumed = frozen_as_train_py_does(yolosurgery.load(saved(model)).model, layers)
    assert frozen(resumed) != frozen(model)
    with pytest.raises(RequestError, match="no class"):
        yolosurgery.rewrite(resumed, classes="unicorn")
    assert frozen(resumed) != frozen(model)
    yolosurgery.rewrite(resumed, **options)
    assert frozen(resumed) == frozen(model)
    assert resumed.yaml == model.yaml
    yolosurgery.rewrite(frozen_as_train_py_does(resumed, []), **options)
    assert frozen(resumed) == []


def test_convert_knows_what_such_a_runs_freeze_means(saved, convert):
    model = frozen_as_train_py_does(tiny.model(), range(4))
    yolosurgery.rewrite(model, c3="full")  # layer 3 becomes three
    path, report = convert(saved(model, epoch=1, opt={"freeze": [4]}), stem="conv2-3")
    new = yolosurgery.load(path)
    assert new.content["opt"]["freeze"] == [7]
    assert new.model.yaml["freeze_renumbered"]["means"] == list(range(7))
    assert "set `freeze: [7]` there" in report.notes[-1]


def test_other_live_models(shared, yolov5, tmp_path):
    yolov5().call("live_cases.the_hub_wrapper", shared(material.YOLOV5N), sample_photos()[0], tmp_path / "hub.pt")
    yolov5().call("live_cases.an_untrained_model", yolosurgery.load(shared("v5.0")).model.yaml)
    yolov5("v5.0").call("live_cases.a_class_that_the_repo_lacks", shared("v5.0"))
    yolov5().call("live_cases.saving_and_verifying_a_live_model", shared("v7.0_seg"), tmp_path / "live.pt")
    assert tiny.classes(tmp_path / "live.pt")[0] == "Focus"


def test_a_distributed_model_is_told_to_rewrite_first(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    try:
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    except RuntimeError as error:
        if sys.platform != "win32":
            raise
        pytest.skip(f"this torch cannot start a process group: {error}")
    try:
        for wrapper in (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel):
            with pytest.raises(RequestError, match="Rewrite it first"):
                yolosurgery.rewrite(wrapper(tiny.model()), stem="conv")
    finally:
        torch.distributed.destroy_process_group()


def test_pending_gradients_are_carried():
    model = tiny.model()
    sum(level.square().sum() for level in model(tiny.images())[1]).backward()
    yolosurgery.rewrite(model, stem="conv")
    carried = model.model[0].conv.weight.grad
    model.zero_grad()
    sum(level.square().sum() for level in model(tiny.images())[1]).backward()
    computed = model.model[0].conv.weight.grad
    assert carried is not computed
    assert (carried - computed).abs().max() < 1e-3 * computed.abs().max()


def test_a_parameter_group_is_never_guessed():
    model = tiny.model()
    apart = model.model[3].cv2.conv.weight
    optimizer = torch.optim.SGD(
        [{"params": [apart]}, {"params": [p for p in model.parameters() if p is not apart]}], 0.1
    )
    with pytest.raises(RequestError, match="different groups"):
        yolosurgery.rewrite(model, c3="full", optimizer=optimizer)
    assert len(model.model) == 10
    assert optimizer.param_groups[0]["params"][0] is apart


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "v5.0"}, "apply to files"),
        ({"stme": "conv"}, "no option 'stme'"),
        ({"stem": "6x6"}, "takes one of conv, focus"),
        ({"optimizer": torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.1)}, "none of this model's parameters"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(RequestError, match=message):
        yolosurgery.rewrite(tiny.model(), **options)
