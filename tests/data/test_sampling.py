from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gn_plugins.data.sampling import MicroBatches, SampleStream, Split


@given(st.integers(1, 50), st.integers(0, 2**31))
def test_each_epoch_has_each_record_once_and_each_place_its_own_seed(size, seed):
    draws = [SampleStream([1.0] * size, seed)[place] for place in range(2 * size)]
    assert (
        sorted(d.record for d in draws[:size])
        == sorted(d.record for d in draws[size:])
        == list(range(size))
    )
    assert len({draw.seed for draw in draws}) == len(draws)


def test_repeat_factors_hold_on_average():
    stream = SampleStream([1, 1.5, 3.5], 0)
    counts = Counter(stream[place].record for place in range(6 * 400))
    assert [counts[record] / 400 for record in range(3)] == pytest.approx([1, 1.5, 3.5], abs=0.06)


@given(st.integers(1, 12), st.integers(1, 5), st.integers(1, 4), st.integers(0, 9))
def test_any_processes_from_any_step_take_the_same_micro_batches(
    batch, micro_batch, processes, step
):
    def micro_batches(rank, count, steps):
        stream, ratios = SampleStream([1.0] * 7, 3), [1, 2, 0.5, 1, 2, 0.5, 1]
        return list(MicroBatches(stream, Split(batch, micro_batch, rank, count), steps, ratios))

    unbroken = micro_batches(0, 1, range(10))
    dealt = [
        one for rank in range(processes) for one in micro_batches(rank, processes, range(step, 10))
    ]
    assert sorted(dealt) == sorted(unbroken[len(unbroken) // 10 * step :])
    assert sum(map(len, dealt)) == batch * (10 - step)
