"""Fixtures for the tests of alerts."""

import pytest

from support.alerting import serve_inbox


@pytest.fixture
def inbox():
    with serve_inbox() as messages:
        yield messages
