"""A leak is traced to its line, to native code in a call or phase, or to a kind of descriptor."""

import sys

import pytest

import stepscope
from support import STEPSCOPE, faults, of_kind

LEAKING = """
    import ctypes, socket, tempfile, time
    import numpy as np
    import stepscope
    from support.slow_code import SlowEnv, train
    libc, kept = ctypes.CDLL(None), []
    libc.malloc.restype = ctypes.c_void_p
    def remember(step):
        kept.append(np.ones(12_000))
    def forget(step):
        np.ones(50_000)
        time.sleep(0.002)
    def leak_natively(step):
        ctypes.memset(libc.malloc(100_000), 1, 100_000)
    def update(step):
        forget(step)
        with stepscope.phase("update"):
            leak_natively(step)
"""


def leak_of(programs, source):
    done = programs.run(LEAKING + source)
    assert done.returncode == 0, done.stderr
    return of_kind(stepscope.open_run(), "memory_leak")[0]


def test_the_launcher_names_the_line_that_keeps_arrays(programs):
    script = programs.write(LEAKING + "    train(SlowEnv(remember), 1500, forget)")
    command = [*STEPSCOPE, "run", "--trace-memory", "--", sys.executable, script]
    assert programs.command(command).wait() == 0
    (leak,) = faults(stepscope.open_run())
    assert (leak.code[0].function, leak.code[0].line) == ("remember", 9)
    assert "allocated in `remember` (train.py:9)" in leak.summary


@pytest.mark.slow_except("step()")
@pytest.mark.parametrize(
    ("where", "arguments"),
    [("step()", "leak_natively)), 1500, forget"), ("the phase update", ")), 1500, update")],
    ids=["step()", "phase"],
)
def test_native_growth_is_placed_in_its_call_or_phase(programs, where, arguments):
    leak = leak_of(programs, f"""
    stepscope.start(trace_memory=True)
    train(stepscope.watch(SlowEnv({arguments})
    """)  # fmt: skip
    assert f"but in native code. It happens in {where}." in leak.summary
    assert leak.code == []


@pytest.mark.slow
def test_untraced_the_advice_says_how_to_trace(programs):
    leak = leak_of(programs, "    train(stepscope.watch(SlowEnv(remember)), 1500, forget)")
    assert "--trace-memory" in leak.advice and "render" not in leak.advice.lower()


def test_a_descriptor_leak_names_the_files_and_sockets(programs):
    done = programs.run(LEAKING + """
    server = socket.create_server(("127.0.0.1", 0), backlog=1000)
    print(server.getsockname()[1])
    def connect(step):
        forget(step)
        if step % 20 == 0:
            kept.append(open(f"episode-{step}.log", "w"))
            kept.append(socket.create_connection(server.getsockname()))
    train(stepscope.watch(SlowEnv()), 2400, connect)
    """)  # fmt: skip
    (leak,) = of_kind(stepscope.open_run(), "handle_leak")
    kinds = {str(programs.folder / "episode-*.log"), f"sockets to 127.0.0.1:{done.stdout.strip()}"}
    assert set(leak.evidence["kinds"]) == kinds
    assert "episode-*.log" in leak.summary
