"""Which of a trace's threads are kept."""

from stepscope.monitor.profiler import threads_to_keep
from stepscope.store.stacks import MAIN_THREAD, thread_number

STARTED = ("Thread._bootstrap", "/usr/lib/python3.11/threading.py", 1)
SCRIPT = ("<module>", "/home/train.py", 1)
USERS = ("load", "/home/train.py", 9)


def test_a_torn_sample_makes_no_other_thread_the_main_one():
    trace = {
        1: [(0, (USERS,)), (200, ())],  # started by native code
        2: [(0, (SCRIPT,)), (100, ())],
        4: [(0, (STARTED, USERS)), (50, (USERS,)), (51, (STARTED, USERS)), (100, ())],
        5: [(0, (STARTED,)), (100, ())],
    }
    own = {ident: thread_number(ident) for ident in (1, 4)}
    assert threads_to_keep(trace, ()) == {**own, 2: MAIN_THREAD}
    assert threads_to_keep(trace, [thread_number(5)])[5] == thread_number(5)
