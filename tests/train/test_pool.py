"""Which case gives each patch, and where in it the patch lies."""

import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from prep.core.threads import map_in_background
from tests.helpers import records
from tests.train.runs import configured
from train.backend.startup import find_backend
from train.config.targets import UNLABELLED
from train.data.pool import Pool, RefillSchedule
from train.data.sampler import Sampler, padded_volume
from train.data.shards import Shards

sizes = st.tuples(*[st.integers(1, 20)] * 3)


def numbers_drawn(refill, patches, seed=0):
    def arrivals(first):
        return (SimpleNamespace(number=n, nbytes=10) for n in itertools.count(first))

    pool = Pool(arrivals, refill, seed)
    return [pool.volume(number).number for number in patches]


@given(st.integers(1, 9), st.booleans(), st.none() | st.integers(1, 7), st.integers(0, 99))
def test_a_resumed_pool_draws_what_it_would_have_drawn(slots, head_start, every, first):
    refill = RefillSchedule(slots, slots if head_start or not every else 0, every)
    whole = numbers_drawn(refill, range(120))
    assert numbers_drawn(refill, range(first, 120)) == whole[first:]
    assert set(whole) == set(range(refill.joined(120)))
    assert all(n >= refill.joined(patch + 1) - slots for patch, n in enumerate(whole))


def test_a_pool_that_holds_everything_draws_each_case_once_in_a_round_by_its_seed():
    first, other = (numbers_drawn(RefillSchedule(9, 9, None), range(45), seed) for seed in (0, 1))
    rounds = [tuple(first[start : start + 9]) for start in range(0, 45, 9)]
    assert all(sorted(one) == list(range(9)) for one in rounds)
    assert len(set(rounds)) == 5 and first != other


def test_cases_of_unknown_size_leave_when_the_bytes_are_spent():
    drawn = numbers_drawn(RefillSchedule(16, 0, 4, budget_bytes=30), range(200))
    assert max(patch // 4 - case for patch, case in enumerate(drawn)) == 2


@pytest.mark.parametrize("budget", [10**9, 30_000])
def test_shards_are_drawn_evenly_and_held_out_ones_never_and_any_start_agrees(data, budget):
    opened, config = configured(data)
    config = replace(config, settings=replace(config.settings, pool_mb=budget / 10**6))
    names = {record.image.tobytes(): id for id, record in records(data).items() if record.fold != 0}

    def drawn(patches):
        pool = Shards(opened, 0).pool(config, (12, 12, 6), find_backend())
        assert (pool.refill.patches_per_case is None) == (budget > 10**6)
        return [names[pool.volume(number).image.tobytes()] for number in patches]

    whole = drawn(range(1280))
    counts = Counter(whole)
    assert len(counts) == 8 and max(counts.values()) - min(counts.values()) <= 48
    for first in (3, 230, 700):
        assert drawn(range(first, first + 100)) == whole[first : first + 100]


@given(sizes, sizes, sizes, st.integers(0, 99), st.booleans())
def test_a_patch_on_foreground_holds_it_and_its_window_is_true_to_the_scan(
    shape, patch, context, number, shifts
):
    image = np.arange(1, np.prod(shape) + 1).reshape(*shape, 1)
    label, place = np.zeros(shape, np.uint8), np.random.default_rng(number).integers(shape)
    label[tuple(place)] = 1
    window = tuple(np.maximum(patch, context))
    volume = padded_volume(image, label, np.zeros(0), window)
    sample = Sampler(patch, window, 1.0, 0, shifts).draw(number, volume)
    assert sample.image.shape == (*window, 1)
    np.testing.assert_array_equal(sample.image[..., 0] == 0, sample.label == UNLABELLED)
    (found,) = np.argwhere(sample.label == 1)
    assert sample.image[tuple(found)] == image[tuple(place)]
    assert (found >= sample.offset).all() and (found < sample.offset + patch).all()


def test_work_done_ahead_is_handed_over_before_its_source_fails():
    def source():
        yield from range(3)
        raise KeyError("the source's own")

    results = map_in_background(str, source())
    assert list(itertools.islice(results, 3)) == ["0", "1", "2"]
    with pytest.raises(KeyError, match="the source's own"):
        next(results)
