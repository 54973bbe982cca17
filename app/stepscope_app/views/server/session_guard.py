"""Keeps a visitor out of another's session. Bokeh lets in whoever names a session's id."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from bokeh.document import Document
from bokeh.protocol.exceptions import ProtocolError
from bokeh.server.tornado import BokehTornado
from bokeh.server.views.session_handler import SessionHandler
from tornado.web import HTTPError

POLICY_VIOLATION = 1008  # the code with which a websocket is closed

Refusal = Callable[[Any], str | None]  # takes Tornado's request

_refusals: weakref.WeakKeyDictionary[Document, Refusal] = weakref.WeakKeyDictionary()


def guard(document: Document, refusal: Refusal) -> None:
    """Keeps from the document's session each request for which `refusal` gives a reason."""
    _wrap_bokeh()
    _refusals[document] = refusal


def _reason_against(request: Any, session: Any) -> str | None:
    refusal = _refusals.get(session.document) if session is not None else None
    return refusal(request) if refusal else None


@functools.cache
def _wrap_bokeh() -> None:
    """Wraps the two ways into a session, since Bokeh has no hook for joining one that exists."""
    get_session, new_connection = SessionHandler.get_session, BokehTornado.new_connection

    async def get_guarded_session(handler: Any) -> Any:
        session = await get_session(handler)  # type: ignore[misc]
        if reason := _reason_against(handler.request, session):
            raise HTTPError(403, reason)
        return session

    def new_guarded_connection(
        server: Any, protocol: Any, socket: Any, context: Any, session: Any
    ) -> Any:
        if reason := _reason_against(socket.request, session):
            socket.close(POLICY_VIOLATION)
            raise ProtocolError(reason)
        return new_connection(server, protocol, socket, context, session)

    SessionHandler.get_session = get_guarded_session  # type: ignore[method-assign]
    BokehTornado.new_connection = new_guarded_connection  # type: ignore[method-assign,assignment]
