"""The page is its owner's. A second user is a real uid, whose tunnel the visitor goes through."""

import asyncio
import os
import re
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import psutil
import pytest
from bokeh.protocol import Protocol
from bokeh.util.token import generate_jwt_token
from playwright.sync_api import expect
from tornado.websocket import websocket_connect

import stepscope
from stepscope import system
from support import ROOT, STEPSCOPE, SceneEnv, free_port, play
from support.browsing import TUNNEL, Visit, open_tab, wait_until_listening

NAME = "private-name"
VERDICT = "No fault found"  # The HTML has this, and the name comes over the websocket.
OTHER_UID = 54321


@pytest.fixture
def tunnel(programs):
    """Gives the address of a server as it is after a user has forwarded its port, as SSH does."""
    if os.geteuid() != 0:
        pytest.skip("needs root, to become a second user")

    def start(address, uid=OTHER_UID):
        port, parts = free_port(), urlsplit(address)
        command = [sys.executable, "-c", TUNNEL, port, parts.port, uid]
        wait_until_listening(programs.command(command, stderr=subprocess.DEVNULL), port)
        return f"http://127.0.0.1:{port}{parts.path}"

    return start


@pytest.fixture
def start_server(programs):
    with stepscope.start(NAME):
        play(stepscope.watch(SceneEnv()), 2)

    def start(kind, *options, **variables):
        port = free_port()
        command, path = [*STEPSCOPE, "serve", "--no-browser"], "/"
        if kind == "panel":
            command = [sys.executable, "-m", "panel", "serve", "app", "--address", "127.0.0.1"]
            path = "/app"
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = programs.command(
            [*command, "--port", port, *options], env=variables, cwd=ROOT, **quiet
        )
        wait_until_listening(server, port)
        return f"http://127.0.0.1:{port}{path}"

    return start


def over_http(address):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as answer:
            return answer.read().decode()
    except urllib.error.HTTPError as error:
        return f"refused with {error.code}"


def over_websocket(address, token):
    """Returns the document of the token's session, or "" if the server closes the connection."""

    async def pull():
        url = address.replace("http", "ws").rstrip("/") + "/ws"
        connection = await websocket_connect(url, subprotocols=["bokeh", token])
        received = []
        while (part := await connection.read_message()) is not None:
            received.append(str(part))
            if len(received) == 3:  # A message has three parts, and the first one greets.
                request = Protocol().create("PULL-DOC-REQ")
                for text in (request.header_json, request.metadata_json, request.content_json):
                    await connection.write_message(text)
            if '"roots"' in received[-1]:
                break
        connection.close()
        return "".join(received)

    return asyncio.run(pull())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "variables"),
    [("stepscope", {}), ("panel", {}), ("stepscope", {"STEPSCOPE_PORTABLE": "1"})],
    ids=["stepscope serve", "panel serve", "without proc"],
)
def test_another_user_gets_no_run_by_any_way_in(start_server, tunnel, kind, variables):
    own = start_server(kind, **variables)
    other = tunnel(own)
    assert VERDICT not in over_http(other)

    owners_page = over_http(f"{own}?bokeh-session-id=owners")
    token = re.search(r'"token":\s*"([^"]+)"', owners_page)[1]
    assert VERDICT in owners_page
    assert NAME in over_websocket(own, token)

    assert over_http(f"{other}?bokeh-session-id=owners") == "refused with 403"
    assert over_http(f"{other}?bokeh-token={token}") == "refused with 403"
    script = "autoload.js?bokeh-autoload-element=a&bokeh-session-id=owners"
    assert over_http(f"{other.rstrip('/')}/{script}") == "refused with 403"
    assert over_websocket(other, token) == ""
    assert over_websocket(other, generate_jwt_token("owners")) == ""
    forged = generate_jwt_token("new", extra_payload={"headers": {}, "cookies": {"user": "root"}})
    document = over_websocket(other, forged)
    assert "No access" in document and NAME not in document


@pytest.mark.slow
def test_a_browser_shows_the_run_to_its_owner_alone(start_server, tunnel, visit):
    address = start_server("stepscope")
    for own in (address, tunnel(address, os.geteuid())):
        page = visit(own)
        open_tab(page, "About")
        expect(page.locator(".figures")).to_contain_text("40 steps")
    page = visit(tunnel(address))
    expect(page.get_by_text("only to the user who started it")).to_be_visible()
    assert NAME not in page.content()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["allowed", "password"])
def test_another_user_can_be_let_in(start_server, tunnel, browser, way):
    if way == "allowed":
        page = Visit(browser, tunnel(start_server("stepscope", STEPSCOPE_ALLOW_REMOTE="1"))).page
    else:
        options = "--basic-auth", "sesame", "--cookie-secret", "s" * 32
        # Not through `visit`, since Panel's login page asks a CDN for a logo. `Visit` blocks that.
        page = Visit(browser, tunnel(start_server("panel", *options))).page
        page.locator("[name=username]").fill("someone")
        page.locator("[name=password]").fill("sesame")
        page.keyboard.press("Enter")
    open_tab(page, "About")
    expect(page.locator(".figures")).to_contain_text("40 steps")
    page.context.close()


@pytest.mark.parametrize("source", ["proc", "psutil", "psutil as on macOS"])
@pytest.mark.parametrize("client_host", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_a_peer_is_known_only_while_it_is_connected(monkeypatch, source, client_host):
    from stepscope_app.views.server.peers import is_own_user

    def refuse(kind):
        raise psutil.AccessDenied

    monkeypatch.setattr(system, "LINUX", source == "proc")
    if "macOS" in source:
        monkeypatch.setattr(psutil, "net_connections", refuse)
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection((client_host, server.getsockname()[1]))
        accepted, peer = server.accept()
        with accepted:
            with client:
                assert is_own_user(*peer) is True
            assert is_own_user(*peer) is None
