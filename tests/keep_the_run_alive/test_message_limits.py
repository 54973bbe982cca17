"""A message fits its service's limits, as Apprise declares them. All go to a local server."""

import time

import pytest

from stepscope.monitor.alerts import sender

COMMAND = "stepscope diagnose 20240101-120000-abcd"
PLACE = "Run camera (20240101-120000-abcd), host a, episode 2, step 5."


def message(number, text):
    return sender.Message(f"fault {number}", f"{text}\n\n{PLACE}\n{COMMAND}", "error")


@pytest.fixture
def limit(inbox, monkeypatch):
    """Gives the local service the limits of another."""

    def set_limits(**limits):
        plugin = type(sender.service_of(inbox.url)[0])
        for name, value in limits.items():
            monkeypatch.setattr(plugin, name, value, raising=False)

    return set_limits


@pytest.mark.parametrize(
    "limits",
    [
        {"body_maxlen": 1024, "title_maxlen": 250},
        {"body_maxlen": 2000, "title_maxlen": 250, "overflow_amalgamate_title": True},
        {"body_maxlen": 160, "title_maxlen": 0},
        {"body_maxlen": 1024, "title_maxlen": 20, "maxlen_in_bytes": True},
        {"body_maxlen": 32768, "title_maxlen": 250, "body_max_line_count": 2},
        {"body_maxlen": 500, "title_maxlen": 0, "body_max_line_count": 2},
    ],
    ids=["pushover", "discord", "sms", "bytes", "two_lines", "two_lines_with_the_title"],
)
def test_a_long_message_keeps_its_last_line(inbox, limit, limits):
    limit(**limits)
    long = message("x" * 400, "Frames turn black. " + "@é\n" * 3000)
    assert sender.deliver(sender.service_of(inbox.url), long)
    title, body = inbox[0]["title"], inbox[0]["message"]
    counted = title + body if limits.get("overflow_amalgamate_title") else body
    size = len(counted.encode() if limits.get("maxlen_in_bytes") else counted)
    assert size <= limits["body_maxlen"] and len(title) <= limits["title_maxlen"]
    assert "Frames turn black" in body and body.endswith(COMMAND)
    assert PLACE in body or limits["body_maxlen"] == 160


@pytest.mark.parametrize("form", ["html", "markdown"])
def test_escaping_counts_against_the_limit(inbox, limit, form):
    limit(body_maxlen=1024, notify_format=form)
    assert sender.deliver(sender.service_of(inbox.url), message(0, "<module> & * " * 200))
    assert len(inbox[0]["message"]) <= 1024 and "abcd" in inbox[0]["message"][-10:]


def test_a_short_message_is_left_as_it_is(inbox):
    assert sender.deliver(sender.service_of(inbox.url), message(0, "Frames turn black."))
    assert inbox[0]["message"] == message(0, "Frames turn black.").body


@pytest.mark.parametrize("length", [100, 5000])
def test_a_merged_message_has_the_newest_first_and_counts_the_rest(inbox, limit, length):
    limit(body_maxlen=1024)
    queue = sender.Sender(inbox.url, pytest.fail)
    for number in range(30):
        queue.send(message(number, "x" * length))
    queue.finish(time.monotonic() + 60)
    body = inbox[-1]["message"]
    shown = [int(line.split()[1]) for line in body.splitlines() if line.startswith("fault")]
    assert len(body) <= 1024 and shown == list(range(29, 29 - len(shown), -1))
    left_out = 30 - sender.MAX_MESSAGES - len(shown)
    assert body.endswith(f"{COMMAND}\n\n{left_out} older alerts left out.")
