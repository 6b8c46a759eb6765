import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest

from meshwright.kernels.ascend import singleop
from meshwright.kernels.ascend.file_types import recognise
from meshwright.kernels.ascend.json_validation import MOST_BYTES, InvalidDocument
from meshwright.kernels.ascend.tbe_request import read_request, write_request
from meshwright.kernels.descriptor import Kernel, Tensor

SAMPLES = Path(__file__).parents[3] / "shared/data/kernel-requests"
KINDS = {"tbe_job": "job", "tbe": "request", "meta": "result", "atc": "atc"}
ABSENT = {"name": "bias", "valid": False}


def fields(shape=(2, 3), **changes):
    layout = {"shape": list(shape), "ori_shape": list(shape), "format": "ND", "ori_format": "NCHW"}
    return layout | {"dtype": "float16", "param_type": "required"} | changes


def tensor(shape=(2, 3), **changes):
    return {"name": "x", "valid": True} | fields(shape, **changes)


def request(**changes):
    info = {
        "name": "mix",
        "kernel_name": "Mix_1",
        "inputs": [[tensor()]],
        "outputs": [[tensor()]],
        "attrs": None,
    }
    return {"op_info": info | changes}


def faults(document):
    with pytest.raises(InvalidDocument) as caught:
        read_request(document)
    return dict(caught.value.faults)


def test_the_call_has_every_kind_of_argument_and_the_input_is_left_alone():
    inputs = [[tensor(())], [ABSENT], [tensor(param_type="dynamic")], [tensor((1,)), ABSENT, tensor((4,))]]
    attributes = [
        {"name": "axes", "valid": True, "value": [0]},
        {"name": "unset", "valid": False},
        {"name": "isRef", "valid": True, "value": True},
        {"name": "mode", "valid": True, "value": None},
        {"name": "keep", "valid": True, "value": False},
    ]
    document = request(inputs=inputs, attrs=attributes)
    before = copy.deepcopy(document)
    call = read_request(document).call
    assert call.inputs == (
        fields(()),
        None,
        (fields(param_type="dynamic"),),
        (fields((1,)), None, fields((4,))),
    )
    assert (call.outputs, call.attributes) == ((fields(),), ([0], None, False))
    assert (call.module, call.function, call.kernel_name) == ("impl.mix", "mix", "Mix_1")
    assert read_request(document).call == call
    call.attributes[0].append(1)
    call.inputs[0]["shape"].append(1)
    assert document == before


def test_dynamic_shapes_and_own_files_change_the_call():
    dynamic = request(is_dynamic_shape=True, inputs=[[tensor((-1,), range=[[1, -1]])]])
    call = read_request(dynamic).call
    assert (call.module, call.inputs[0]["range"]) == ("impl.dynamic.mix", [[1, None]])
    assert read_request(request() | {"impl_path": "/ops/my_mix.py"}).call.module == "my_mix"


def test_the_call_is_to_the_module_that_the_request_was_written_for():
    written = write_request(kernel(), "Ascend910B3", "mix", "impl.ops_nn.dynamic.mix")
    assert read_request(written).call.module == "impl.ops_nn.dynamic.mix"


def test_a_missing_flag_hides_no_other_fault():
    found = faults(request(inputs=[[fields(dtype="")]], attrs=[{"value": 1}]))
    paths = [
        "inputs[0][0].valid",
        "inputs[0][0].name",
        "inputs[0][0].dtype",
        "attrs[0].valid",
        "attrs[0].name",
    ]
    assert list(found) == [f"$.op_info.{path}" for path in paths]


def test_every_missing_key_and_empty_word_is_named_at_once():
    empty = tensor(name="", format="", ori_format=" ", dtype="", param_type="")
    document = request(kernel_name="", inputs=[[tensor()], [{"valid": True}, {}]], outputs=[[empty]])
    document["op_info"]["attrs"] = [{"valid": True}, {"name": "a"}]
    del document["op_info"]["name"]
    missing = ["name", "inputs[1][1].valid", "attrs[0].name", "attrs[0].value", "attrs[1].valid"]
    missing += [f"inputs[1][0].{key}" for key in ("name", *fields())]
    blank = ["kernel_name", *(f"outputs[0][0].{key}" for key, value in empty.items() if value in ("", " "))]
    expected = dict.fromkeys(missing, "is missing") | dict.fromkeys(blank, "is empty")
    assert faults(document) == {f"$.op_info.{path}": complaint for path, complaint in expected.items()}


@pytest.mark.parametrize(
    ("document", "path", "words"),
    [
        ({}, "$.op_info", "is missing"),
        (7, "$", "is a whole number, not an object"),
        (request(inputs=[tensor()]), "$.op_info.inputs[0]", "is an object, not a list"),
        (request(inputs=[[]]), "$.op_info.inputs[0]", "is empty"),
        (request(inputs=[[None]]), "$.op_info.inputs[0][0]", "is null"),
        (request(inputs=[[tensor() | {"valid": "false"}]]), "$.op_info.inputs[0][0].valid", "is text"),
        (
            request(inputs=[[tensor(ori_shape=[2, True])]]),
            "$.op_info.inputs[0][0].ori_shape[1]",
            "not a whole",
        ),
        (request(inputs=[[tensor(ori_shape=[-7])]]), "$.op_info.inputs[0][0].ori_shape", "the size -7"),
        (request(inputs=[[tensor(param_type="Dynamic")]]), "$.op_info.inputs[0][0].param_type", "not one of"),
    ],
)
def test_a_wrong_value_is_one_fault(document, path, words):
    found = faults(document)
    assert list(found) == [path] and words in found[path]


def kernel(**changes):
    x = Tensor.plain((4, 20), "float32", name="x")
    weight = Tensor(
        shape=(2, 1, 16, 16), ori_shape=(4, 20), format="FRACTAL_NZ", ori_format="ND", dtype="float16"
    )
    many, axes = x.replace(param_type="dynamic"), Tensor.plain((1,), "int64", const_value=(1,))
    inputs = ((x.replace(**changes),), (weight,), (None,), (many, many), (axes,))
    return Kernel(
        "Mix", inputs, ((x,),), (("scale", 0.5), ("pads", [1, 2]), ("mode", "same"), ("keep", True))
    )


def test_a_name_is_stable_and_covers_all_but_the_tensors_names():
    assert kernel().name == kernel(name="other").name == "Mix_884f3942dce9c9c8c014"
    changes = {"shape": (4,), "ori_shape": (4,), "format": "NCHW", "ori_format": "NCHW", "dtype": "int32"}
    changes |= {"param_type": "optional", "const_value": (1,)}
    others = [kernel(**{field: value}) for field, value in changes.items()]
    others += [Kernel("Mix", (), (), (("a", value),)) for value in (1, 1.0, True, "1", [1])]
    assert len({each.name for each in (kernel(), *others)}) == len(others) + 1


@pytest.mark.parametrize(
    "write",
    [
        lambda kernel: write_request(kernel, "Ascend910B3", "mix"),
        lambda kernel: [singleop.to_atc(kernel)],
        singleop.to_op_compiler,
    ],
    ids=["request", "atc", "op_compiler"],
)
def test_what_is_written_reads_back_as_the_same_kernel(write):
    (read,) = recognise(json.loads(json.dumps(write(kernel()))), "file").kernels
    assert read.name == kernel().name


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the third-party samples in ../shared are absent")
@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*.json")), ids=lambda path: path.stem)
def test_real_files_pass_however_they_were_saved(sample, command, tmp_path):
    code, out, _ = command("kernels", "check", sample, "--json")
    found = json.loads(out)
    assert (code, found["kind"]) == (
        0,
        next(kind for start, kind in KINDS.items() if sample.name.startswith(start)),
    )
    assert bool(found["kernels"]) == (found["kind"] != "result" and "initialize" not in sample.name)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "saved.json").write_text(sample.read_text(), encoding=encoding, newline="\r\n")
        assert command("kernels", "check", "saved.json", "--json").out == out


def test_fusions_are_recognised():
    nodes = [{"type": "Data"}, {"type": "Add"}, {"type": "Relu"}]
    assert recognise({"fusion_op": {"op_list": nodes}}, "file").description.endswith("of Add, Relu")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"op_info": "\xff"}', "not UTF-8"),
        (b'{"op_info": 1, "op_info": 2}', "the key 'op_info' twice"),
        (b'{"op_info": 1e999}', "not a finite number"),
        (b"[" * 40 + b"]" * 40, "levels deep"),
        (b"[" * 10**5, "levels deep"),
        (b"[" * 10**6, "more than 250,000 values"),
        (b"[" + b"1," * 3_900_000 + b"1]", "more than 250,000 values"),
        (json.dumps(request(inputs=[[tensor([1] * 10**6)]])).encode(), "more than 250,000 values"),
        (b" " * (MOST_BYTES + 1), "larger than 8.0 MiB"),
        (b"[" + b"1," * 10**4 + b"1]", "stopped after 1000 faults"),
        (b'{"format": "meshwright-plan"}', "kernels list"),
        (
            b'[{"op": "Add", "input_desc": [{"shape": []}], "output_desc": []}]',
            "$[0].input_desc[0].type is missing",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_files_are_refused(content, words, command, tmp_path):
    (tmp_path / "bad.json").write_bytes(content)
    code, out, err = command("kernels", "check", "bad.json", "--json")
    assert code == 2 and words in err
    assert json.loads(out)["ok"] is False and json.loads(out)["errors"]


def test_a_files_text_stays_text(command, tmp_path):
    (tmp_path / "odd.json").write_text(json.dumps(request(name="[red]\x1b[2J\ud800")))
    code, out, _ = command("kernels", "check", "odd.json")
    assert code == 0 and "impl.[red]\\x1b[2J\\ud800." in out and "kernel_name='Mix_1'" in out


def test_check_reads_stdin_without_importing_torch():
    job = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "meshwright", "kernels", "check", "-"],
        input=json.dumps(request()),
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0 and "impl.mix.mix(" in job.stdout and " torch\n" not in job.stderr
