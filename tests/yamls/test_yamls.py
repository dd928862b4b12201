"""Building models from yamls, and keeping a yaml true to its model through the rewrites."""

import pytest
import yaml

import yolosurgery
from tests import material, stock, tiny
from yolosurgery import InputError, RequestError
from yolosurgery.commands.demo import model_yamls
from yolosurgery.model.network import Network
from yolosurgery.nn.rows import YOLOV5_DIALECTS
from yolosurgery.yamls import build, to_row
from yolosurgery.yamls.model_yaml import ModelYaml

# The options that make each of the shipped yamls from the one with a Focus.
SHIPPED = {
    "conv": {"stem": "conv"},
    "full": {"stem": "conv", "c3": "full"},
    "full-fresh": {"stem": "conv", "c3": "full-fresh", "allow_lossy": True},
}
ATTENTION = [-1, 1, "SE", [32]]  # a row that is not stock, and so hides its output width


@pytest.fixture
def written(tmp_path):
    """Give a function that writes a config as a yaml file, and returns its path."""

    def write(config):
        (tmp_path / "model.yaml").write_text(yaml.safe_dump(config))
        return tmp_path / "model.yaml"

    return write


@pytest.mark.parametrize("size", ["n", "s"])
@pytest.mark.slow
def test_the_shipped_yamls_are_what_the_product_writes(converted, size):
    source = model_yamls() / f"yolov5{size}_focus.yaml"
    assert converted(source, stem="focus").read_text() == source.read_text()
    for form, options in SHIPPED.items():
        assert converted(source, **options).read_text() == (model_yamls() / f"yolov5{size}_{form}.yaml").read_text()
    assert len(list(model_yamls().glob("*.yaml"))) == 8


@pytest.mark.parametrize("form", ["focus", *SHIPPED])
def test_stock_builds_the_shipped_yamls_as_we_do(yolov5, form):
    path = model_yamls() / f"yolov5n_{form}.yaml"
    yolov5().register()
    ours = build.read(path).root.state_dict()
    assert yolov5().shapes_of_yaml(path) == {name: tuple(tensor.shape) for name, tensor in ours.items()}


def test_the_conv_yaml_is_the_official_architecture(shared):
    official = yolosurgery.load(shared(material.YOLOV5N)).model.yaml
    ours = yaml.safe_load((model_yamls() / "yolov5n_conv.yaml").read_text())
    assert ours == {key: official[key] for key in ours}


def test_every_stock_yaml_is_understood(release):
    paths = [path for path in (stock.root_of(release()) / "models").rglob("*.yaml") if path.name != "anchors.yaml"]
    assert len(paths) > 20
    for path in paths:
        if "x" not in path.stem and "l6" not in path.stem:
            report = yolosurgery.inspect(path)
            assert not report.unknown_blocks, path
            assert not report.notes, path
            assert report.cost.multiply_adds, path


def test_a_yaml_gets_the_rows_that_its_checkpoint_would(written, small, converted):
    options = {
        "stem": "conv2-3",
        "c3": "full",
        "spp": "pool3",
        "upsample": "deconv",
        "classes": [2, 0],
        "target": "v6.0",
    }
    text = converted(written(tiny.config()), **options).read_text()
    assert yaml.safe_load(text) == yolosurgery.load(converted(small, **options)).model.yaml
    assert "\n  - [-1, 1, Conv, [16, 2, 2, 0, 1, False]]  # 0\n" in text


def test_new_widths_survive_another_class_count(written, converted, yolov5):
    """The full form is three times as wide as the hidden layer, and with 11 classes a written 48 stays unscaled."""
    anchors = [[10, 13, 16, 30, 33, 23]] * 2
    config = tiny.config(replace={8: [-1, 1, "C3", [32, False]]}, anchors=anchors, width_multiple=0.5)
    new = yaml.safe_load(converted(written(config), c3="full").read_text())
    for classes in (3, 11):
        shapes = yolov5().shapes_of_yaml(written({**new, "nc": classes}))
        assert shapes["model.10.conv.weight"] == (24, 24, 1, 1)


def test_rows_of_unknown_blocks_are_carried(written, converted):
    config = tiny.config(replace={4: [-1, 1, "CBAM", [32, "spatial"]]}, notes="kept")
    new = yaml.safe_load(converted(written(config), c3="full").read_text())
    assert new["backbone"][6] == [-1, 1, "CBAM", [32, "spatial"]]
    assert new["notes"] == "kept"


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ({4: ATTENTION}, {"spp": "pool3"}),
        ({4: ATTENTION, 5: [-1, 1, "nn.BatchNorm2d", []]}, {"upsample": "deconv"}),
        ({3: ATTENTION}, {"c3": "full-fresh", "allow_lossy": True}),
        ({1: ATTENTION, 2: [-1, 1, "Focus", [16, 3]]}, {"stem": "conv2-3"}),
    ],
    ids=str,
)
def test_what_needs_an_unknown_width_is_refused(written, converted, rows, options):
    path = written(tiny.config(replace=rows))
    with pytest.raises(RequestError, match="number of input channels is unknown"):
        converted(path, **options)
    name, form = next(iter(options.items()))
    option = f"--{name} {form}"
    assert [entry.status for entry in yolosurgery.inspect(path).rewrites if entry.option == option] == ["no"]


def test_a_row_that_depends_on_an_unknown_width_is_not_rewritten(written, converted):
    rows = {3: ATTENTION, 4: [-1, 1, "DWConv", [32, 3, 2, 1, "nn.Hardswish()"]]}
    with pytest.raises(RequestError, match=r"DWConv at layer 4 cannot be written"):
        converted(written(tiny.config(replace=rows)), act="relu", allow_lossy=True)


def test_a_width_is_known_again_after_a_stock_row(written, converted):
    rows = {3: ATTENTION, 4: [-1, 1, "Conv", [96, 3, 2, None, 3]]}
    new = yaml.safe_load(converted(written(tiny.config(replace=rows)), spp="pool3").read_text())
    assert new["backbone"][4:6] == [rows[4], [-1, 1, "Conv", [48, 1, 1]]]


@pytest.mark.parametrize("options", [{"c3": "full"}, {"spp": "sppf"}, {"stem": "conv7"}], ids=str)
def test_the_rows_that_are_written_do_not_depend_on_the_unknown_width(written, converted, options):
    def other_rows(row):
        rows = {1: row, 2: [-1, 1, "Focus", [16, 3]], 3: row, 4: [-1, 1, "C3", [32]], 5: [-1, 1, "SPP", [32]]}
        rows[6] = [-1, 1, "nn.Identity", []]
        new = yaml.safe_load(converted(written(tiny.config(replace=rows)), **options).read_text())
        return [other for other in new["backbone"] + new["head"] if other != row]

    assert other_rows(ATTENTION) == other_rows([-1, 1, "Conv", [40, 1]])


def test_no_count_is_guessed(written, convert, cli):
    path = written(tiny.config(replace={3: ATTENTION}))
    report = yolosurgery.inspect(path).to_json()
    assert set(report["cost"].values()) == {None}
    blocks = [layer["block"] for layer in report["layers"]]
    assert [index for index, block in enumerate(blocks) if block["parameters"] is None] == [3, 4, 8]
    assert [index for index, block in enumerate(blocks) if block["channels_in"] is None] == [4, 7, 8]
    _, _, totals = cli("inspect", path).stdout.partition("total, at 640 px")
    assert totals.split()[:2] == ["?", "?"]
    _, conversion = convert(path, c3="full")
    assert conversion.cost_after.parameters is None
    assert conversion.changes[0].cost_before.parameters is None
    assert yolosurgery.inspect(written(tiny.config(ATTENTION, ch=1))).input_channels == 1


def test_a_checkpoints_weights_give_the_width_that_its_yaml_hides(saved, converted):
    model = tiny.model(replace={4: [-1, 1, "Conv", [48, 3, 2]]})
    tiny.make_foreign(model.model[4], "SE")
    model.yaml["backbone"][4] = ATTENTION
    new = yolosurgery.load(converted(saved(model), spp="pool3")).model
    assert new.yaml["backbone"][4:6] == [ATTENTION, [-1, 1, "Conv", [24, 1, 1]]]


def test_a_row_that_would_not_rebuild_its_layer_is_never_saved(small, converted, monkeypatch):
    monkeypatch.setattr(to_row.LayerRowWriter, "written_width", lambda self, channels: channels + 8)
    with pytest.raises(RequestError, match="at layer 0 cannot be written as a yaml row"):
        converted(small)


def test_a_yaml_that_was_already_wrong_is_reported(saved, convert):
    model = tiny.model()
    model.yaml = tiny.config(replace={4: [-1, 1, "Conv", [32, 5, 2]]})
    path, report = convert(saved(model))
    assert yolosurgery.load(path).model.yaml["backbone"][0][2] == "Conv"
    assert "does not describe layer 4" in report.notes[0]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"nc": 3}, "this is not a model yaml: it needs `backbone` and `head` lists"),
        (tiny.config(replace={2: [-1, 1, "Conv"]}), "row 2 is not of the form [from, number, module, args]"),
        (tiny.config(head=[]), "it has 6 rows for 10 layers"),
        (
            tiny.config(width_multiple="half"),
            "`depth_multiple` and `width_multiple` (or `scales`) must be positive, unquoted numbers",
        ),
    ],
    ids=["no rows", "malformed row", "too few rows", "bad multiple"],
)
def test_an_embedded_yaml_that_cannot_be_parsed_is_reported_with_the_cause(config, cause):
    model = tiny.model()
    model.yaml = config
    model_yaml, notes = ModelYaml.read(Network(model), YOLOV5_DIALECTS)
    assert model_yaml is None
    assert notes == [f"The embedded yaml does not describe this model ({cause})."]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"train": "images", "names": ["a"]}, "Is it a data yaml"),
        (tiny.config(replace={2: [-1, 1, "Conv"]}), "row 2 is not of the form"),
        (tiny.config(replace={2: [7, 1, "Conv", [16]]}), "row 2 reads from 7"),
        (tiny.config(replace={2: [-1, 1, "Conv", ["wide"]]}), "row 2: its arguments"),
        (tiny.config(replace={7: [[-1, 1], 1, "Concat", [1]]}), "do not fit together"),
        (tiny.config(width_multiple="half"), "unquoted numbers"),
        ({key: value for key, value in tiny.config().items() if key != "width_multiple"}, "no `width_multiple`"),
    ],
)
def test_bad_yamls(written, config, message):
    with pytest.raises(InputError, match=message):
        yolosurgery.inspect(written(config))
