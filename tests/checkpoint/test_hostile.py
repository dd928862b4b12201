"""Hostile and damaged files are refused with one of our errors, and run nothing."""

import json
import subprocess
import sys
from collections import Counter

import pytest

import yolosurgery
from tests import fuzz_exports, tiny
from tests.fuzz import Fuzzer, UltralyticsFuzzer
from tests.hostile import FILES

pytestmark = pytest.mark.slow

# Converts each file that it is given, and prints the error messages. On Linux it has 1 GiB of spare address space.
CONVERT_UNDER_CAPS = """
import json, signal, sys, pathlib, yolosurgery
yolosurgery.convert  # imports torch, before the cap is set
if sys.platform == "linux":
    import resource
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30),) * 2)
messages = {}
for name in sys.argv[1:]:
    if hasattr(signal, "setitimer"):
        signal.setitimer(signal.ITIMER_PROF, 20)  # of processor time; it kills the process
    try:
        yolosurgery.convert(name, "out" + pathlib.Path(name).suffix)
    except yolosurgery.InputError as error:
        messages[name] = str(error)
print(json.dumps(messages))
"""


def test_each_hostile_file_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    for name, (write, _) in FILES.items():
        write(tmp_path / name)
    command = [sys.executable, "-c", CONVERT_UNDER_CAPS, *FILES]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    messages = json.loads(result.stdout)
    wrong = {name: messages.get(name) for name, (_, phrase) in FILES.items() if phrase not in messages.get(name, "")}
    assert wrong == {}
    assert {path.name for path in tmp_path.iterdir()} == set(FILES)


def test_escapes_and_markup_in_names_stay_text(saved, cli, tmp_path):
    model = tiny.model()
    model.names = ["\x1b]0;title\x07\x1b[2J", "[red]cat[/bold] :smile:", "\u202egod\nPASS"]
    path = saved(model)
    for arguments in (
        ["inspect", path],
        ["convert", path, tmp_path / "new.pt", "--classes", "0,1"],
        ["convert", path, tmp_path / "x.pt", "--classes", "cat"],
    ):
        printed = cli(*arguments).output
        assert "[red]cat[/bold]" in printed
        assert not {"\x1b", "\x07", "\u202e"} & set(printed)


def test_a_slice_of_the_fuzzer_for_ultralytics_files(tmp_path):
    rare_seeds = (134, 460, 721, 4049, 5259)
    assert {"ok", "InputError"} <= set(map(UltralyticsFuzzer(tmp_path).run, [*range(10), *rare_seeds]))


@pytest.mark.slow
def test_a_seeded_slice_of_the_fuzzer(tmp_path):
    fuzzer = Fuzzer(tmp_path)
    rare_seeds = (2416, 8769, 10729, 12827, 15546, 15709)
    outcomes = Counter(map(fuzzer.run, [*range(200), *rare_seeds]))
    assert outcomes["ok"] > 10
    assert outcomes["InputError"] > 10


def test_a_graph_with_a_name_that_is_not_utf8(small, tmp_path):
    graph = tmp_path / "model.onnx"
    yolosurgery.export(small, graph, imgsz=64)
    graph.write_bytes(graph.read_bytes().replace(b"/model.1/", b"/model.\xff/"))
    with pytest.raises(yolosurgery.InputError, match="not UTF-8"):
        yolosurgery.verify(small, graph)


def test_a_seeded_slice_of_corrupted_exports(tmp_path):
    kinds = ("tensors", "onnx")
    fuzz_exports.write_seeds(tmp_path, kinds)
    outcomes = {fuzz_exports.run(tmp_path, seed, kinds) for seed in range(30)}
    assert {"tensors: InputError", "onnx: InputError", "onnx: ok"} <= outcomes
