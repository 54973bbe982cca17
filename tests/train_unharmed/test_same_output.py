"""A program's output meets the same file, pipe or terminal, and the same errors, as unrecorded."""

import contextlib
import os
import signal
import sys
import termios

import psutil
import pytest

import stepscope
from support import STEPSCOPE, wait_for
from support.faulty_programs import ended_run
from support.unharmed import UNRECORDED, Job, Terminal, assert_same, small_disk, write

CAPTURED = ("launcher", "console")


def redirected(redirection, before=()):
    """Returns the options of a job whose output a shell has redirected."""
    return lambda way: {"prefix": [*before, "sh", "-c", f'exec "$@" {redirection}', "sh"]}


def lines_of(job):
    return ended_run(job.store).console()["text"].tolist()


REPORTS_ITS_ERROR = """
    train(make())
    try:
        for number in range(1_000_000):
            os.write(1, b"step %d\\n" % number)
    except OSError as error:
        save("error", error)
        sys.exit(3)
"""


@pytest.mark.slow_except(">/dev/full")
@pytest.mark.parametrize("redirection", [">/dev/full", "1</dev/null"])
def test_output_that_cannot_be_written(programs, redirection):
    source = "train(make()); os.write(1, b'result')"
    outcome, _ = assert_same(programs, source, ways=CAPTURED, options=redirected(redirection))
    assert outcome.code == 1 and "OSError" in outcome.stderr


@pytest.mark.slow
def test_output_with_no_descriptor(programs):
    source = "save('result', (sys.stdout, train(make())))"
    assert assert_same(programs, source, options=redirected(">&-"))[0].code == 0


@pytest.mark.slow
def test_output_that_fills_its_disk(programs, mount_namespaces):
    options = redirected(">../disk/log", small_disk(programs.folder / "disk", "size=64k"))
    outcome, _ = assert_same(programs, REPORTS_ITS_ERROR, ways=CAPTURED, options=options)
    assert outcome.files == {"error": b"[Errno 28] No space left on device\n"}


def test_output_whose_reader_goes_away(programs):
    options = {"prefix": ["sh", "-c", '{ "$@"; echo "exit $?" >&2; } | head -n 2', "sh"]}
    script = write(programs, REPORTS_ITS_ERROR)
    for way in (UNRECORDED, *CAPTURED):
        job = Job(programs, script, way, **options)
        stdout, stderr = job.process.communicate(timeout=60)
        assert stdout == "step 0\nstep 1\n" and stderr.endswith("exit 3\n")
        assert (job.folder / "error").read_text() == "[Errno 32] Broken pipe\n"


@pytest.mark.slow_except(1)
@pytest.mark.parametrize("width", [1, 5000])
def test_print_fails_in_the_end_after_its_reader_has_gone(programs, width):
    options = {"prefix": ["sh", "-c", '"$@" | head -n 1', "sh"]}
    source = f"""
    train(make())
    try:
        while True:
            print("x" * {width})
    except BrokenPipeError as error:
        save("error", error)
        os._exit(0)
    """
    script = write(programs, source)
    for way in (UNRECORDED, *CAPTURED):
        job = Job(programs, script, way, **options)
        job.process.communicate(timeout=60)
        assert (job.folder / "error").read_text() == "[Errno 32] Broken pipe\n"


def test_a_handler_prints_and_saves_after_its_reader_has_died(programs):
    def preempt(job):
        job.expect("ready")
        job.process.stdout.close()
        job.process.terminate()

    source = """
    def save_and_leave(number, frame):
        for _ in range(20):
            print("preempted, saving")
            time.sleep(0.01)
        save("checkpoint", "whole")
        os._exit(0)
    signal.signal(signal.SIGTERM, save_and_leave)
    train(make())
    print("ready", flush=True)
    time.sleep(100)
    """
    outcome, _ = assert_same(programs, source, preempt, CAPTURED)
    assert outcome.files == {"checkpoint": b"whole\n"}


@pytest.mark.slow
def test_a_slow_reader_has_all_output_before_that_of_the_next_command(programs):
    options = {"prefix": ["sh", "-c", '{ "$@"; echo next; } | { sleep 4; cat; }', "sh"]}
    source = "train(make()); print('a line\\n' * 14_000)"
    outcome, _ = assert_same(programs, source, ways=CAPTURED, options=lambda way: options)
    assert outcome.stdout.endswith("a line\n\nnext\n")


@pytest.mark.slow
def test_a_handler_of_sigwinch_gets_the_new_size(programs):
    source = """
    sizes = []
    signal.signal(signal.SIGWINCH, lambda *_: sizes.append(os.get_terminal_size().columns))
    print("ready")
    wait_until(lambda: sizes)
    save("result", sizes)
    """
    with Terminal() as terminal:
        job = Job(programs, write(programs, source), "launcher", **terminal.options)
        terminal.wait_to_see(b"ready")
        termios.tcsetwinsize(terminal.screen, (30, 90))
        assert job.outcome().files == {"result": b"[90]\n"}


def test_a_log_file_can_be_synced_and_sought_and_is_still_recorded(programs):
    source = """
    train(make())
    __import__("faulthandler").enable(1)
    subprocess.run("sleep 2 &", shell=True)  # It has lost its parent, and is no other job.
    print("first", flush=True)
    os.fsync(1)
    subprocess.run(["echo", "from a child"])
    print(os.lseek(1, 0, os.SEEK_CUR), flush=True)
    """
    outcome, jobs = assert_same(programs, source, ways=CAPTURED, options=redirected(">log"))
    assert outcome.files == {"log": b"first\nfrom a child\n19\n"}
    assert [lines_of(jobs[way]) for way in CAPTURED] == [["first", "from a child", "19"]] * 2


@pytest.mark.slow
def test_jobs_that_share_a_log_record_only_their_own_lines(programs):
    source = """
    train(make())
    print("line of", os.environ["WAY"], flush=True)
    os.fsync(1)
    wait_until(lambda: open("../log").read().count("line of") == 3)
    """
    with open(programs.folder / "log", "ab") as log:
        neighbour = programs.command(["cat"], stdout=log)
        _, jobs = assert_same(programs, source, ways=CAPTURED, options=lambda way: {"stdout": log})
    neighbour.kill()
    assert [lines_of(jobs[way]) for way in CAPTURED] == [[f"line of {way}"] for way in CAPTURED]


@pytest.mark.slow
def test_the_lines_of_a_job_that_joins_the_log_are_not_taken(programs):
    path = programs.folder / "log"
    with open(path, "ab") as log:
        job = Job(programs, write(programs, "print('ours'); input()"), "launcher", stdout=log)
        wait_for(path.read_text)
        wait_for(lambda: len(stepscope.open_run(store=job.store).console()))
        chatter = "while echo CUDA out of memory; do sleep 0.05; done"
        programs.command(["sh", "-c", f"sleep 1; {chatter}"], stdout=log)
    wait_for(lambda: path.read_text().count("CUDA") > 3)
    job.process.communicate("\n")
    assert lines_of(job) == ["ours"]
    assert "Give each job a file of its own" in " ".join(ended_run(job.store).unchecked)


@pytest.mark.slow
def test_output_that_the_program_redirects_stays_there(programs):
    source = """
    import atexit
    atexit.register(print, "at exit")
    train(make())
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 1)
    print("redirected")
    """
    assert assert_same(programs, source)[0].files == {"log": b"redirected\nat exit\n"}


@pytest.mark.slow_except("launcher")
@pytest.mark.parametrize("way", [UNRECORDED, *CAPTURED])
def test_curses_gets_its_keys_and_gives_the_terminal_back(programs, way):
    source = """
    import curses
    train(make())
    def ask(screen):
        screen.addstr("press two keys")
        return screen.getch(), screen.getch()
    save("result", (curses.wrapper(ask), os.tcgetpgrp(1) == os.getpgrp(), os.get_terminal_size()))
    """
    with Terminal() as terminal:
        termios.tcsetwinsize(terminal.screen, (30, 100))
        modes = termios.tcgetattr(terminal.screen)
        job = Job(programs, write(programs, source), way, env={"TERM": "xterm"}, **terminal.options)
        terminal.wait_to_see(b"press two keys")
        terminal.type(b"q\x1bOA")
        result = job.outcome(20).files["result"]
        assert result == b"((113, 259), True, os.terminal_size(columns=100, lines=30))\n"
        assert termios.tcgetattr(terminal.screen) == modes


@pytest.mark.slow
def test_ctrl_z_stops_the_job_and_fg_lets_it_go_on(programs):
    script = programs.write("print('typed', input('ready') * 2)")
    with Terminal() as terminal:
        shell = programs.command(["bash", "--norc", "-i"], **terminal.options)
        try:
            terminal.type(f"{' '.join(STEPSCOPE)} run -- {sys.executable} {script}\n".encode())
            terminal.wait_to_see(b"ready")
            terminal.type(b"\x1a")
            terminal.wait_to_see(b"Stopped")
            (launcher,) = psutil.Process(shell.pid).children()
            terminal.type(b"fg\n")
            wait_for(lambda: launcher.status() != "stopped")
            terminal.type(b"yes\n")
            terminal.wait_to_see(b"typed yesyes")
        finally:
            for process in psutil.Process(shell.pid).children(recursive=True):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("way", CAPTURED)
def test_a_secret_variable_that_is_set_late_is_printed_but_not_stored(programs, way):
    source = """
    train(make())
    os.environ["JUDGE_API_KEY"] = "late" + "r2d2c3po"
    print("calling with", os.environ["JUDGE_API_KEY"])
    """
    job = Job(programs, write(programs, source), way)
    assert job.outcome().stdout == "calling with later2d2c3po\n"
    assert lines_of(job) == ["calling with <hidden>"]
