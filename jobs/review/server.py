"""The app's routes, and serving them on loopback."""

import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from importlib.resources import files
from typing import Any

import uvicorn
from jinja2 import ChoiceLoader, Environment, PackageLoader
from pydantic import TypeAdapter, ValidationError, validate_call
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.review.guard import Guard
from weakshot.jobs.review.session import ROUTES, Session

_JOBS = "weakshot.jobs"
_FILES = {"theme.css": "report", "marking.js": "report"}
_FILES |= dict.fromkeys(("app.css", "app.js", "panels.js"), "review")
"""By name, the folder of each. They are read as data, since importing the report loads torch."""
_TYPES = {"css": "text/css", "js": "text/javascript"}
_IMMUTABLE = {"Cache-Control": "private, max-age=86400, immutable"}  # An id covers the bytes.


def build_app(session: Session, token: str) -> ASGIApp:
    """Return the app, whose every path starts with the token."""
    methods = {name: validate_call(getattr(session, name)) for name in ROUTES}
    loader = ChoiceLoader([PackageLoader(_JOBS, folder) for folder in ("review", "report")])
    page = Environment(loader=loader, autoescape=True).get_template("app.html").render()

    async def call(request: Request) -> Response:
        if (method := methods.get(request.path_params["name"])) is None:
            return Response(status_code=404)
        try:
            arguments = TypeAdapter(dict[str, Any]).validate_json(await request.body())
            return JSONResponse(await run_in_threadpool(lambda: method(**arguments)))
        except (UsageError, ValidationError) as error:
            return JSONResponse({"error": str(error)}, 400)
        except OSError as error:
            return JSONResponse({"error": f"The storage failed: {error}"}, 503)

    def image(request: Request) -> Response:
        key = request.path_params["id"]
        try:
            data = session.run.gallery.jpeg(key) if key < 2**63 else None
        except (UsageError, OSError) as error:
            return Response(str(error), 503, media_type="text/plain")
        return Response(data, 200, _IMMUTABLE, "image/jpeg") if data else Response(status_code=404)

    def file(request: Request) -> Response:
        if (name := request.path_params["name"]) not in _FILES:
            return Response(status_code=404)
        data = files(_JOBS).joinpath(_FILES[name], name).read_bytes()
        return Response(data, media_type=_TYPES[name.rpartition(".")[2]])

    routes = [
        Route("/", lambda request: HTMLResponse(page)),
        Route("/api/{name}", call, methods=["POST"]),
        Route("/image/{id:int}", image),
        Route("/{name}", file),
    ]
    return Guard(Starlette(routes=[Mount(f"/{token}", routes=routes)]), token)


def serve(out: Location, port: int, say: Callable[[str], object]) -> None:
    """Open the run, `say` the link, and serve it until Ctrl-C."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UsageError(f"Port {port} cannot be used: {error}. Choose another --port.") from None
    with listener:
        # Connections inherit this. Without it, each small answer would wait 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        session, token = Session(out), secrets.token_urlsafe(24)
        # The access log would show the token.
        options: dict[str, Any] = {
            "access_log": False,
            "log_config": None,
            "lifespan": "off",
            "ws": "none",
        }
        server = uvicorn.Server(uvicorn.Config(build_app(session, token), **options))
        say(f"Review it at http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
        say("Verdicts are saved as you give them. Press Ctrl-C to stop.")
        try:
            with suppress(KeyboardInterrupt):
                server.run([listener])
        finally:
            session.stop()
