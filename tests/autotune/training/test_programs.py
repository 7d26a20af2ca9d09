from autotune.training.programs import random_program
from tensorsched.language import serial
from tensorsched.language.tensor import computation_of


def key_of(seed):
    inputs, outputs, _ = random_program(seed)
    return serial.key_of(computation_of(inputs, outputs))


def test_a_seed_always_gives_the_same_program_and_other_seeds_give_others():
    keys = [key_of(seed) for seed in range(12)]
    assert len(set(keys)) == len(keys)
    assert key_of(3) == keys[3]
