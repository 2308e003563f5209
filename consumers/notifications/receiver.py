"""Posts messages to RUNFOLD_NOTIFY_URL. That address is a secret, so nothing here logs it or puts it in an error."""

import contextlib
import hashlib
import os
import socket
import ssl
import threading
import urllib.request
from http import HTTPStatus
from typing import Any, Final, NamedTuple

import httpx2

from runfold.consumers.notifications.formats import Message, format_of
from runfold.consumers.retry_after import retry_after
from runfold.settings import Settings, SettingsError

TIMEOUT_S: Final = 10.0
"""For a whole request, however slowly the answer comes."""

_CONNECT_S: Final = 4.0
_HEADERS: Final = {"content-type": "application/json", "user-agent": "runfold", "connection": "close"}
_PHRASES: Final = {status.value: f" {status.phrase}" for status in HTTPStatus}


class Failure(NamedTuple):
    error: str
    status: int | None = None
    retry_after: float = 0

    @property
    def is_gone(self) -> bool:
        """Whether the receiver wants nothing more."""
        return self.status == HTTPStatus.GONE

    @property
    def is_of_the_message(self) -> bool:
        """Whether the receiver refused this message, and may well take another."""
        return self.status in (400, 413, 422)


class Receiver:
    """It uses a bare transport, because a client would log each request's URL. So it follows no redirect either."""

    def __init__(self, settings: Settings) -> None:
        if settings.notify_url is None:
            raise SettingsError("There is nowhere to send notifications. Set RUNFOLD_NOTIFY_URL.")
        self._url = settings.notify_url
        self.format = format_of(settings)
        self.digest = hashlib.sha256(self._url.get_secret_value().encode()).hexdigest()[:16]
        self._transport: httpx2.HTTPTransport | None = None
        self._socket: socket.socket | None = None
        self._was_cut = False

    def post(self, message: Message, timeout: float = TIMEOUT_S) -> Failure | None:
        """Returns None if the receiver took the message. The body of its answer is never read."""
        headers, body = self.format.request(message)
        self._was_cut, timer = False, threading.Timer(timeout, self.cut_off)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting, and `close` keeps the time.
            timer.start()
        try:
            limits = httpx2.Timeout(timeout, connect=min(timeout, _CONNECT_S)).as_dict()
            request = httpx2.Request(
                "POST",
                self._url.get_secret_value(),
                headers=_HEADERS | headers,
                content=body,
                extensions={"timeout": limits, "trace": self._note_socket},
            )
            response = self._transport_to(request.url).handle_request(request)
            response.close()
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
            is_late = self._was_cut or isinstance(error, httpx2.TimeoutException)
            return Failure("The receiver did not answer in time." if is_late else _described(error))
        finally:
            timer.cancel()
            if (copy := self._socket) is not None:
                self._socket = None
                copy.close()
        if response.is_success:
            return None
        status = response.status_code
        note = " Redirects are not followed." if 300 <= status < 400 else ""
        error_text = f"The receiver answered {status}{_PHRASES.get(status, '')}.{note}"
        return Failure(error_text, status, retry_after(response.headers))

    def cut_off(self) -> None:
        """Ends the request that is in flight. Any thread may call it."""
        self._was_cut = True
        if (copy := self._socket) is not None:
            with contextlib.suppress(OSError):
                copy.shutdown(socket.SHUT_RDWR)

    def _note_socket(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):  # A copy, because TLS takes the original over.
            self._socket = info["return_value"].get_extra_info("socket").dup()
            if self._was_cut:
                self.cut_off()

    def _transport_to(self, url: httpx2.URL) -> httpx2.HTTPTransport:
        if self._transport is None:
            proxies = {} if urllib.request.proxy_bypass(url.host) else urllib.request.getproxies()
            proxy = proxies.get(url.scheme) or proxies.get("all")
            self._transport = httpx2.HTTPTransport(
                proxy=proxy and (proxy if "://" in proxy else f"http://{proxy}"),
                limits=httpx2.Limits(max_keepalive_connections=0),
            )
        return self._transport


def _described(error: BaseException) -> str:
    """Describes an error by its class and its number alone. Its message may quote the address, or the receiver."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLError):
        detail = f"TLS failed with {cause.reason}"
    elif isinstance(cause, socket.gaierror):
        detail = "Its host name was not found"
    else:
        detail = os.strerror(cause.errno) if cause and cause.errno else type(error).__name__
    return f"The request to the receiver failed: {detail}."
