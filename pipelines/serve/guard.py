"""The web server, and who may use it: the checks of host, origin, token, size and load."""

import hmac
import ipaddress
import logging
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from cheroot import wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter
from flask import Flask, Response, abort, g, jsonify, request
from werkzeug.exceptions import HTTPException

from pipelines.serve.model_process import without_identity
from prep.core.findings import BadCase, JobError, UsageError

logger = logging.getLogger(__name__)

MOST_UPLOAD_BYTES = 2_000_000_000
MOST_REQUESTS = 8
IDLE_SECONDS = 60
_THREADS, _MOST_CONNECTIONS, _MOST_HEADER_BYTES, _MOST_PARTS = 32, 128, 64_000, 10_000
# These need no token. The last checks it by itself.
_OPEN_ROUTES = ("health", "auth", "login", "studies.download_scan")
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def is_loopback(host: str) -> bool:
    """Tells whether a name or an address can only mean this machine. It looks nothing up."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def guarded_app(host: str, token: str) -> Flask:
    """Makes an application that has only the routes for logging in, and checks every request."""
    app = Flask(__name__, static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=MOST_UPLOAD_BYTES, MAX_FORM_PARTS=_MOST_PARTS)
    app.url_map.strict_slashes = False
    # Viewers number the labels by their order.
    app.json.sort_keys = False  # type: ignore[attr-defined]
    places = threading.BoundedSemaphore(MOST_REQUESTS)

    @app.before_request
    def check() -> None:
        # Any web page can send requests here, or have its own name stand for this address.
        if is_loopback(host) and not is_loopback(urlsplit(request.host_url).hostname or ""):
            abort(403, "The Host is not this machine. Use 127.0.0.1 or localhost.")
        is_own = request.origin is None or request.origin.partition("://")[2] == request.host
        if not is_own or request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
            abort(403, "Other web pages may not use this server. Type its address.")
        given = request.authorization
        g.is_known = _is_token(token, given and (given.token or given.password))
        if request.endpoint not in _OPEN_ROUTES:
            require_token()
        if request.method in ("POST", "PUT") and request.endpoint != "login":
            g.has_place = places.acquire(blocking=False)
            if not g.has_place:
                abort(503, f"{MOST_REQUESTS} requests are waiting already.", retry_after=5)

    @app.teardown_request
    def leave(_: object) -> None:
        if g.pop("has_place", False):
            places.release()

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        if response.status_code == 401:
            response.headers["WWW-Authenticate"] = 'Basic realm="voxshard"'
        return response

    @app.get("/auth/")
    def auth() -> Any:
        return {"enabled": bool(token)}

    @app.post("/auth/token")
    def login() -> Any:
        request.max_content_length = _MOST_HEADER_BYTES
        if not _is_token(token, request.form.get("password")):
            abort(401, "The password is not the server's token.")
        return {"token_type": "Bearer", "access_token": token}

    app.add_url_rule("/auth/token/valid", "valid", lambda: {"valid": True})
    app.register_error_handler(Exception, _refusal)
    return app


def require_token() -> None:
    """Refuses the request unless it has the token, or the server has none."""
    if not g.is_known:
        abort(401, "Send the token as `Authorization: Bearer TOKEN`, or as the password.")


@contextmanager
def listening(app: Flask, host: str, port: int, tls: ssl.SSLContext | None) -> Iterator[int]:
    """Serves the application in the background, and gives the port."""
    server: Any = wsgi.Server(
        (host, port),
        app,
        _THREADS,
        request_queue_size=_MOST_CONNECTIONS,
        accepted_queue_size=_MOST_CONNECTIONS,
        accepted_queue_timeout=0,
        timeout=IDLE_SECONDS,
    )
    server.max_request_header_size = _MOST_HEADER_BYTES
    # To keep a connection, it would read the whole of a refused upload into memory.
    server.keep_alive_conn_limit = 0
    server.error_log = lambda *_, **__: None  # It quotes requests.
    server.ssl_adapter = _LateHandshake(tls) if tls else None
    server.prepare()
    threading.Thread(target=server.serve, daemon=True).start()
    try:
        yield server.bind_addr[1]
    finally:
        server.stop()


class _LateHandshake(BuiltinSSLAdapter):
    """Leaves the handshake to the request's thread, so that a silent client holds up no other."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls

    def wrap(self, sock: Any) -> Any:
        wrapped = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        return wrapped, {"wsgi.url_scheme": "https"}


def _is_token(token: str, given: Any) -> bool:
    return not token or hmac.compare_digest(token.encode(), (given or "").encode(errors="replace"))


def _refusal(error: Exception) -> Response:
    """Tells the client why a request failed. The log does not, as that may name a case."""
    headers = {}
    if isinstance(error, HTTPException):
        status, detail, headers = error.code or 500, error.description, dict(error.get_headers())
    elif isinstance(error, BadCase):
        status, detail = 400, f"{error.finding.cause}. {error.finding.remedy}"
    elif isinstance(error, UsageError):
        status, detail = 400, str(error)
    else:
        status, detail = 500, str(error) if isinstance(error, JobError) else without_identity(error)
        logger.warning(f"A request has failed: {detail}")
    response = jsonify(detail=detail)
    response.status_code = status
    response.headers.update({key: headers[key] for key in headers if key != "Content-Type"})
    return response
