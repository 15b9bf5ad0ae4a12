"""The first tries of each fuzzer. `python -m tests.benchmarks.fuzz` goes on from them."""

import random

import pytest

from tests.fuzz.targets import CLEAR, TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_mutated_input_gives_a_right_result_or_a_clear_message(name, tmp_path):
    attempt, passed = TARGETS[name](tmp_path), 0
    for seed in range(40 if name == "headers" else 200):
        try:
            attempt(random.Random(seed))
            passed += 1
        except CLEAR as error:
            assert ". " in str(error) or str(error).endswith("."), error
    assert passed
