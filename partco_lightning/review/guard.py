"""Lets a request through only from this machine's browser, and only with the token.

The token begins every path. A cookie would also go to every other program on localhost.
"""

import hmac
import re
from collections.abc import Callable, Iterable
from typing import Any

from werkzeug import Response
from werkzeug.utils import redirect

WsgiApp = Callable[[dict[str, Any], Any], Iterable[bytes]]

# Any port, since an SSH tunnel may begin at another.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """Wraps a WSGI app, which sees paths without the token, and so cannot log it."""

    def __init__(self, app: WsgiApp, token: str) -> None:
        self._app, self._token = app, token

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        def start_with_headers(status: str, headers: list[tuple[str, str]], *rest: Any) -> Any:
            return start_response(status, [*headers, *_HEADERS.items()], *rest)

        token, slash, path = environ.get("PATH_INFO", "").removeprefix("/").partition("/")
        if reason := self._objection(environ, token):
            return Response(reason, 403, mimetype="text/plain")(environ, start_with_headers)
        if not slash:  # the page's links are relative
            return redirect(f"/{self._token}/")(environ, start_with_headers)
        inner = {**environ, "SCRIPT_NAME": f"/{self._token}", "PATH_INFO": f"/{path}"}
        return self._app(inner, start_with_headers)

    def _objection(self, environ: dict[str, Any], token: str) -> str | None:
        host = environ.get("HTTP_HOST", "")
        if not _LOOPBACK.fullmatch(host):
            return "A review answers only as 127.0.0.1 or localhost. From elsewhere, use ssh -L."
        if environ.get("HTTP_ORIGIN", f"http://{host}") != f"http://{host}":
            return "A review answers only its own page."
        if not hmac.compare_digest(token.encode(), self._token.encode()):
            return "Open the whole address that `partco review` printed. Each start has a new one."
        return None
