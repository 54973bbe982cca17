"""Decides whether a visitor may see runs: by default, only the user who started the server."""

from __future__ import annotations

import ipaddress
import re
from typing import Any
from urllib.parse import urlsplit

import panel as pn
from bokeh.settings import settings as bokeh_settings

from stepscope import settings
from stepscope_app.views.server import peers, session_guard

_PROXY_HEADER = re.compile(
    r"(x-)?forwarded.*|via|x-real-ip|x-original-.*|.*-(client|connecting)-ip", re.I
)
_REMEDY = (
    " Forward the port with SSH as its user, or start the server with Panel's authentication,"
    f" or with {settings.ALLOW_REMOTE}=1 to show the runs to everyone who can reach it."
)


def refusal_reason() -> str | None:
    """Returns why this visitor is shown no run data, or None if they may see it."""
    has_login = pn.config.basic_auth or pn.config.oauth_provider
    is_authenticated = has_login and pn.state.user not in (None, "guest")
    if settings.flag(settings.ALLOW_REMOTE) or is_authenticated:
        return None
    if pn.config.reuse_sessions:
        return (
            "With --reuse-sessions one visitor's page is shown to the next, so no run is"
            " shown. Start the server without it."
        )
    document = pn.state.curdoc
    request: Any = getattr(document and document.session_context, "request", None)
    # Bokeh's copy of the request can come from a token, which a visitor may write.
    request = getattr(request, "_request", request)
    if reason := _reason_against(request):
        return reason
    assert document is not None
    session_guard.guard(document, _reason_against)
    _allow_origin(request.host.lower())
    return None


def _reason_against(request: Any) -> str | None:
    """Returns why Tornado's request is not known to come from the server's own user."""
    if not _is_loopback(getattr(request, "remote_ip", None)):
        return "This server shows runs only to its own machine." + _REMEDY
    if any(map(_PROXY_HEADER.fullmatch, request.headers)):
        return "This server shows no runs through a proxy." + _REMEDY
    # Another site can point its own name at 127.0.0.1, and so have a visitor's browser ask for it.
    host = urlsplit(f"//{request.host}").hostname
    if host != "localhost" and not _is_loopback(host):
        return "This server shows runs only at localhost or 127.0.0.1." + _REMEDY
    # Root is no exception, since a forwarder of root's, such as Docker's, carries anyone.
    is_own_user = peers.is_own_user(*request.connection.context.address[:2])
    if is_own_user is None:
        return "This server cannot tell whether you are the user who started it." + _REMEDY
    if not is_own_user:
        return "This server shows runs only to the user who started it." + _REMEDY
    return None


def _allow_origin(host: str) -> None:
    """Lets the page connect under the address that it was opened at, such as a forwarded port."""
    origin = host if urlsplit(f"//{host}").port else f"{host}:80"
    bokeh_settings.allowed_ws_origin.set_value([*{*bokeh_settings.allowed_ws_origin(), origin}])


def _is_loopback(address: str | None) -> bool:
    try:
        parsed = ipaddress.ip_address(address or "")
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback
