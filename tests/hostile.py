"""Hostile files of our own making, each with the words of its refusal. A payload would create `payload ran`."""

import pickle
import struct
import zipfile

import torch
import yaml

from tests import tiny
from yolosurgery.checkpoint import pickler
from yolosurgery.nn.standin import Opaque, stand_in_class
from yolosurgery.safety import limits

MARK = b"X\x0b\x00\x00\x00payload ran"
LEGACY_HEADER = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))


def archive(pickled, **entries):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target:
            target.writestr("archive/data.pkl", b"\x80\x02" + pickled + b".")
            for name, megabytes in entries.items():
                with target.open(f"archive/data/{name}", "w") as member:
                    for _ in range(megabytes):
                        member.write(bytes(limits.MIB))

    return write


def raw(content):
    return lambda path: path.write_bytes(content)


def spoiled(spoil):
    def write(path):
        model = tiny.model()
        pickler.write({"model": model, "extra": spoil(model)}, path, legacy=False)

    return write


def config(**settings):
    return raw(yaml.safe_dump(tiny.config(**settings)).encode())


def share_massively(model):
    inner = model.model[1].act
    for _ in range(20):
        inner = torch.nn.Sequential(inner, inner, inner, inner)
    model.model[1].act = inner


def oversized(path):
    with open(path, "wb") as stream:
        stream.truncate(limits.FILE_BYTES + 1)


def laughs(template):
    lines = [f"a{n}: &a{n} " + template.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return raw("\n".join(["a0: &a0 {x: 1}", *lines]).encode())


def set_on(layer, name, value):
    return spoiled(lambda model: vars(model.model[layer]).__setitem__(name, value))


CALLS, LIMIT = "None of it was run", "over the limit"
FILES = {
    "reduce.pt": (archive(b"cos\nmkdir\n" + MARK + b"\x85R"), CALLS),
    "reduce of a package.pt": (archive(b"cnumpy\nsavetxt\n" + MARK + b"]\x86R"), "calls numpy.savetxt"),
    "inst.pt": (archive(b"(" + MARK + b"inumpy\nsave\n"), CALLS),
    "obj.pt": (archive(b"(cnumpy\nsave\n" + MARK + b"o"), CALLS),
    "newobj.pt": (archive(b"cnumpy\nmemmap\n" + MARK + b"\x85\x81"), "calls numpy.memmap"),
    "newobj_ex.pt": (archive(b"cnumpy\nmemmap\n)}\x92"), CALLS),
    "stack global.pt": (archive(b"\x8c\x02os\x8c\x05mkdir\x93" + MARK + b"\x85R"), CALLS),
    "dotted name.pt": (archive(b"\x8c\x05torch\x8c\x08os.mkdir\x93" + MARK + b"\x85R"), CALLS),
    "extension.pt": (archive(b"\x82\x01"), CALLS),
    "getattr chain.pt": (
        archive(b"c__builtin__\ngetattr\ncmodels.yolo\nDetect\nX\x08\x00\x00\x00__init__\x86R"),
        CALLS,
    ),
    "getattr then call.pt": (
        archive(b"c__builtin__\ngetattr\ncmodels.yolo\nDetect\nX\x07\x00\x00\x00forward\x86R)R"),
        CALLS,
    ),
    "nested load.pt": (archive(b"ctorch.storage\n_load_from_bytes\nC\x01x\x85R"), CALLS),
    "torch constructor.pt": (
        archive(b"ctorch.nn.modules.linear\nLinear\nJ\xff\xff\xff\x00J\xff\xff\xff\x00\x86R"),
        CALLS,
    ),
    "constructor as a method.pt": (  # an object whose `decode_array` is BatchNorm2d, passed as a dtype
        archive(
            b"cnumpy.core.multiarray\nscalar\ncevil\nDtype\n)\x81}X\x0c\x00\x00\x00decode_array"
            b"ctorch.nn.modules.batchnorm\nBatchNorm2d\nsbJ\x00\x00\x00\x40\x86R"
        ),
        "expected a NumpyDtype",
    ),
    "state on a class.pt": (archive(b"ctorch.nn.modules.conv\nConv2d\n}X\x01\x00\x00\x00xK\x01sb"), CALLS),
    "legacy header.pt": (raw(b"\x80\x02cos\nmkdir\n" + MARK + b"\x85R."), CALLS),
    "legacy keys.pt": (raw(LEGACY_HEADER + b"\x80\x02}.\x80\x02cos\nmkdir\n" + MARK + b"\x85R."), CALLS),
    "forward replaced.pt": (set_on(1, "forward", stand_in_class("evil", "run", Opaque)), CALLS),
    "method replaced.pt": (set_on(1, "float", stand_in_class("evil", "run", Opaque)), CALLS),
    "hook.pt": (set_on(1, "_forward_hooks", {0: stand_in_class("evil", "run", Opaque)}), CALLS),
    "embedded expression.pt": (spoiled(lambda model: model.yaml.update(activation="exec('x')")), "would run"),
    "oversized.pt": (oversized, "file's size"),
    "zip bomb.pt": (archive(b"N", zeros=200), "unpacked size"),
    "large pickle.pt": (archive(b"N0" * (9 * limits.MIB)), "pickle's size"),
    "many steps.pt": (archive(b"N0" * limits.PICKLE_STEPS), "steps"),
    "claimed length.pt": (raw(LEGACY_HEADER + b"\x80\x05\x96" + struct.pack("<q", 1 << 40)), "truncated"),
    "deep lists.pt": (archive(b"]" * 50_000 + b"a" * 49_999), "nesting"),
    "deep tuple as a key.pt": (archive(b"})" + b"\x85" * 200_000 + b"Ns"), "nesting"),
    "shared tuple as a key.pt": (archive(b"})" + b"2\x86" * 60 + b"Ns"), "nesting"),
    "huge view.pt": (spoiled(lambda model: torch.zeros(1).expand(1 << 20, 1 << 20)), "elements in one tensor"),
    "many views.pt": (spoiled(lambda model: [torch.zeros(1).expand(1 << 26)] * 50), "its tensors claim"),
    "cycle.pt": (spoiled(lambda model: model.model[1].add_module("parent", model)), "contains itself"),
    "massive sharing.pt": (spoiled(share_massively), LIMIT),
    "many layers.pt": (spoiled(lambda model: [model.model.append(torch.nn.ReLU()) for _ in range(1000)][:0]), "layers"),
    "from too high.pt": (set_on(7, "f", [-1, 99]), "layer 7 reads from layer 99"),
    "from too low.pt": (set_on(2, "f", -9), "layer 2 reads from layer -9"),
    "huge feature maps.pt": (
        spoiled(
            lambda model: (
                setattr(model.model[1].conv, "padding", (255, 255)) or setattr(model.model[6], "scale_factor", 255.0)
            )
        ),
        "feature maps",
    ),
    "expression.yaml": (config(replace={1: [-1, 1, "__import__('os').mkdir('payload ran')", []]}), "would run"),
    "argument.yaml": (config(replace={1: [-1, 1, "Conv", ["open('payload ran', 'w')"]]}), "would run"),
    "function as a module.yaml": (config(replace={1: [-1, 1, "os.system", ["id"]]}), "would run"),
    "builtin as a module.yaml": (config(replace={1: [-1, 1, "exec", ["x"]]}), "would run"),
    "python tag.yaml": (raw(b"nc: !!python/object/apply:os.mkdir [payload ran]"), "not valid yaml"),
    "laughs.yaml": (laughs("[{}]"), "expands to"),
    "merged laughs.yaml": (laughs("{{<<: [{}]}}"), "expands to"),
    "deep.yaml": (raw(b"a: " + b"[" * 5000), "nested"),
    "long.yaml": (raw(b"# padding\n" * 110_000), "yaml's size"),
    "repeats.yaml": (config(replace={3: [-1, 10**6, "C3", [16]]}), "repeats"),
    "wide.yaml": (config(replace={3: [-1, 1, "C3", [10**6]]}), LIMIT),
}
