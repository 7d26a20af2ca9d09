import copy
import json
import random
import subprocess
import sys

import numpy as np
import pytest

import tensorsched as ts
from tensorsched.frontends.numpy.inverses import copysign
from tensorsched.language.serial import family_of, from_json, key_of, to_json
from tensorsched.language.tensor import Tensor, computation_of
from tests.programs import (
    PROGRAMS,
    convolution,
    gather,
    guarded_reductions,
    literals,
    matmul,
    recurrence,
    softmax_and_position,
)


def through_text(computation):
    return json.loads(json.dumps(to_json(computation), allow_nan=False))


@pytest.mark.parametrize("program", PROGRAMS)
def test_round_trip_keeps_everything(program):
    computation = program()
    again = from_json(through_text(computation))
    assert through_text(again) == through_text(computation)
    assert (key_of(again), family_of(again)) == (key_of(computation), family_of(computation))


@pytest.mark.parametrize("program", [softmax_and_position, recurrence, literals])
def test_round_trip_computes_the_same(program):
    results = []
    for each in (program(), from_json(through_text(program()))):
        rng = np.random.default_rng(0)
        arrays = [np.asarray(rng.normal(size=a.shape) * 3, a.dtype.numpy) for a in each.inputs]
        evaluate = ts.evaluate(list(map(Tensor, each.inputs)), list(map(Tensor, each.outputs)))
        results.append(evaluate(*arrays))
    np.testing.assert_equal(*results)


def test_round_trip_keeps_an_operator_that_only_a_front_end_declares():
    x = ts.placeholder(4)
    computation = computation_of([x], ts.compute(4, lambda i: copysign(x[i], x[0])))
    assert key_of(from_json(through_text(computation))) == key_of(computation)


def test_key_ignores_names_and_nothing_else():
    assert key_of(matmul(name="other")) == key_of(matmul())
    others = [matmul(7), matmul(dtype="float64"), matmul(constant=True), matmul(scale=2.5)]
    assert len({key_of(each) for each in [*others, *(program() for program in PROGRAMS)]}) == 13


def test_family_ignores_sizes_and_literals():
    assert family_of(matmul(7, scale=1 / 7)) == family_of(matmul())
    assert len({family_of(matmul(**each)) for each in ({}, {"constant": 1}, {"dtype": "f8"})}) == 3


def test_key_ignores_the_order_in_which_terms_were_made():
    def declare(flipped):
        x = ts.placeholder(20)

        def element(i):
            parts = {n: i // n for n in ([3, 2] if flipped else [2, 3])}
            return x[parts[2] + 2 * parts[3]]

        return computation_of([x], ts.compute(12, element))

    assert key_of(declare(False)) == key_of(declare(True))


def test_key_is_the_same_in_another_process():
    code = "import json, sys; from tensorsched.language.serial import *; "
    code += "print(key_of(from_json(json.load(sys.stdin))))"
    text = json.dumps(to_json(convolution()))
    found = subprocess.run([sys.executable, "-c", code], input=text, capture_output=True, text=True)
    assert found.stdout.strip() == key_of(convolution())


def test_stand_ins_are_repeatable_and_safe_as_indices():
    first, second = (from_json(to_json(matmul(70, constant=True))).constants[0] for _ in range(2))
    assert np.array_equal(first.data, second.data) and first.data.min() > 0
    assert len(np.unique(first.data, axis=0)) == 70 and not first.data.flags.writeable
    assert not from_json(to_json(gather())).constants[0].data.any()


def test_sharing_and_depth_cost_one_node_each():
    x = ts.placeholder(2)

    def element(i):
        value = x[i]
        for _ in range(3000):
            value = value * value
        return value

    computation = computation_of([x], ts.compute(2, element))
    assert len(to_json(computation)["stages"][0]["nodes"]) == 3001
    assert key_of(from_json(to_json(computation))) == key_of(computation)


@pytest.mark.parametrize(
    ("program", "old", "new", "message"),
    [
        (matmul, '"version": 1', '"version": 4', "Upgrade"),
        (matmul, '["Ca", "float32[6,6]"]', '["Ca", "float32[6,5]"]', "outside the shape"),
        (matmul, '["Ca", "float32[6,6]"]', '["Ca", "int32[6,6]"]', "no operator 'mul'"),
        (matmul, '"mul"', '"system"', "no operator 'system'"),
        (matmul, '"read", 0', '"read", 2', "does not exist"),
        (matmul, '"results": [', '"results": [0, ', "wrong types"),
        (matmul, "[6,6]", "[9999999,9999999]", "too large"),
        (gather, '"index", 4', '"index", 5', "not clamped"),
        (guarded_reductions, '"linear", [-1, 2]', '"linear", [-2, 7]', "outside the shape"),
    ],
)
def test_tampering_is_refused(program, old, new, message):
    text = json.dumps(to_json(program()))
    assert old in text
    with pytest.raises(ts.ComputeError, match=message):
        from_json(json.loads(text.replace(old, new)))


@pytest.mark.parametrize("program", PROGRAMS)
def test_any_damage_is_refused_or_harmless(program):
    junk = [None, True, -1, 0, 1, 3, 10**400, 1.5, "", "i0", "s0", "a0", "k0", "index", "mod"]
    junk += ["select", "clamp", "checked", "nonneg", "float32[]", [], [[]], [0], {}]
    rng, original = random.Random(0), through_text(program())
    for _ in range(250):
        data = copy.deepcopy(original)
        holders = [data]
        for holder in holders:
            values = holder.values() if isinstance(holder, dict) else holder
            holders += [value for value in values if value and isinstance(value, list | dict)]
        holder = rng.choice(holders)
        place = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[place] = rng.choice(junk)
        if rng.random() < 0.2:
            del holder[place]
        try:
            accepted = from_json(data)
        except ts.ComputeError:
            continue
        assert key_of(from_json(through_text(accepted))) == key_of(accepted)
