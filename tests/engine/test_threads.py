from itertools import accumulate, count
from types import SimpleNamespace

import pytest
import torch

from gn_plugins.engine import threads


@pytest.mark.skipif(not hasattr(threads._OPENMP, "kmp_set_blocktime"), reason="needs LLVM's OpenMP")
def test_threads_sleep_only_while_the_machine_is_busy(monkeypatch):
    assert threads._seconds_for_us() > 0
    enough = torch.get_num_threads()
    seconds = accumulate([0, enough, enough - 0.5, enough, enough - 0.5])
    monkeypatch.setattr(threads, "_seconds_for_us", seconds.__next__)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=count().__next__))
    blocktime = threads._OPENMP.kmp_get_blocktime
    usual = blocktime()
    assert [blocktime() for _ in threads.sharing_cores(range(4))] == [usual, usual, 0, usual]
    assert blocktime() == usual > 0
