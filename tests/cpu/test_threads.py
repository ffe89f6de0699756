"""Which threads a kernel runs on."""

import sys

import pytest

from maskless._cpu.runtime import threads
from maskless._ops.problem import Host
from support import run_python


def test_the_pool_wakes_no_more_threads_than_the_work_is_worth():
    without_a_team = Host(lambda: 8)
    assert [threads.thread_count(without_a_team, work) for work in (64 * 768, 600_000, 10**8)] == [1, 3, 8]


@pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="torch's threads have not been tried here")
def test_tensors_run_on_torchs_threads_and_leave_their_count_alone():
    code = """
        import threading, torch, maskless.torch as ours
        x = torch.ones(1 << 22)
        torch.set_num_threads(1)
        expected = ours.dropout(x, 0.3, rng=1)
        torch.set_num_threads(3)
        print(ours.dropout(x, 0.3, rng=1).equal(expected), torch.get_num_threads(), threading.active_count())
    """
    assert run_python(code) == "True 3 1"
