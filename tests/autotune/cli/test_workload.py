import pytest

import tensorsched as ts
from autotune.cli.workload import Spec, declare
from tensorsched import ops
from tensorsched.language.serial import key_of
from tensorsched.language.tensor import computation_of


@pytest.mark.parametrize(
    ("spec", "shapes", "operator"),
    [
        (Spec(["matmul", "2x3", "3,4"]), [(2, 3), (3, 4)], ops.matmul),
        (Spec(["relu", "scalar"]), [()], ops.relu),
        (Spec(["softmax", "4X5"], ["dim=-2"]), [(4, 5)], lambda x: ops.softmax(x, dim=-2)),
        (Spec(["reshape", "4x6", "3x8"]), [(4, 6)], lambda x: ops.reshape(x, (3, 8))),
        (
            Spec(["einsum", "ij,j", "2x3", "3"]),
            [(2, 3), (3,)],
            lambda a, b: ops.einsum("ij,j", a, b),
        ),
        (
            Spec(["conv", "1x2x5x5", "3x2x3x3", "none"], ["padding=1,0"]),
            [(1, 2, 5, 5), (3, 2, 3, 3)],
            lambda x, w: ops.conv(x, w, padding=(1, 0)),
        ),
        (
            Spec(["attention", "4x2", "4x2", "4x2"], ["is_causal=true"]),
            [(4, 2)] * 3,
            lambda *x: ops.attention(*x, is_causal=True),
        ),
        (Spec(["gelu", "4"], ["approximate=none"]), [(4,)], ops.gelu),
    ],
)
def test_words_declare_what_python_would(spec, shapes, operator):
    inputs = [ts.placeholder(shape) for shape in shapes]
    assert key_of(declare(spec)) == key_of(computation_of(inputs, operator(*inputs)))


def test_types_and_constants():
    made = declare(Spec(["matmul", "2x3:uint8", "3x4"], ["out_dtype=int32"], [1], "int8"))
    arrays = (*made.inputs, *made.constants, *made.outputs)
    assert [array.dtype.name for array in arrays] == ["uint8", "int8", "int32"]
    assert len(made.constants) == 1


WORK = """\ufeffimport tensorsched as ts\r
print("noise")\r
def double(n=4):\r
    x = ts.placeholder((n,))\r
    return [x], ts.compute((n,), lambda i: 2 * x[i], name="[bold]名\\x1b")\r
def broken():\r
    return 1 / 0\r
def partial():\r
    return []\r
"""


def test_a_function_takes_arguments_and_its_names_stay_text(command, tmp_path):
    (tmp_path / "my work.py").write_bytes(WORK.encode())
    shown = command("show", "my work.py:double", "--set", "n=7", "--as", "loops", "--json").json
    assert "[bold]" in shown["workload"] and "\x1b" not in shown["workload"] + shown["text"]
    assert shown["workload"].endswith("(float32[7])") and shown["record"] is None


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("tune matmull 2x2", 2, "attention, avg_pool"),
        ("tune matmul 2x2", 2, "The form is: matmul A_SHAPE B_SHAPE"),
        ("tune matmul 2x2 2by2", 2, "b is '2by2'"),
        ("tune matmul 2x2 2x2 --set stride", 2, "NAME=VALUE"),
        ("tune matmul 2x2 2x2 --constant 2", 2, "no tensor 2"),
        ("tune matmul 2x3 2x3", 1, "matmul"),
        ("tune matmul 2x2 2x2 --dtype real", 1, "float32"),
        ("tune matmul 2x2 2x2 --seconds 0", 1, "above 0"),
        ("tune matmul 2x2 2x2 --target gpu", 1, "unknown target"),
        ("tune matmul 2x2 2x2 --log .", 1, "cannot write the tuning log"),
        ("tune work.py", 2, "name the function"),
        ("tune absent.py:f", 1, "there is no file"),
        ("tune work.py:absent", 1, "has no function 'absent'"),
        ("tune work.py:broken", 1, "work.py, line 7: ZeroDivisionError"),
        ("tune work.py:partial", 1, "must return (inputs, outputs)"),
        ("best absent.jsonl", 1, "no tuning log at"),
        ("show", 1, "no timed record"),
        ("show matmul 2x2 2x2", 1, "Tune it first"),
        ("report", 1, "no records"),
    ],
)
def test_mistakes_are_explained(line, status, message, command, tmp_path):
    (tmp_path / "work.py").write_bytes(WORK.encode())
    ran = command(*line.split(), "--json")
    assert (ran.status, ran.out) == (status, "") and message in ran.err
