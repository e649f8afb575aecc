"""An HTTP resource as a file-like object.

FFmpeg's own client does not pass its TLS options on to HLS segments, and does not expose the
headers that distinguish a recording from a camera.
"""

import base64
import os
import re
import ssl
import string
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse, HTTPSConnection, InvalidURL
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from edgeseg.errors import EdgesegError
from edgeseg.runtime.streaming.sources import live
from edgeseg.runtime.streaming.sources.network.tls import TlsConfig, make_certificate_error
from edgeseg.runtime.streaming.sources.redaction import redact_url

# FFmpeg seeks between an MP4's audio and video. A seek within this distance makes no request.
SHORT_SEEK_BYTES = 1 << 22


class HttpFile:
    """The body of a GET response. Errors are EdgesegError, and hold no password.

    Args:
        url: an http:// or https:// URL, which may hold a user name and a password.
        tls: applies to this URL and to every redirect.
        start: the offset of the first byte to read.
        end: the offset after the last byte to read, or 0 for the end of the resource.
    """

    def __init__(self, url: str, tls: TlsConfig, start: int = 0, end: int = 0) -> None:
        self._description, self._end = redact_url(url), end
        match = re.match(r"\w+://(([^/?#]*)@)", url)  # urlsplit rejects some passwords.
        with self._wrap_open_errors():
            self._url = quote(url.replace(match[1], "", 1) if match else url, string.punctuation)
            self._opener = _build_opener(tls, self._url, match[2] if match else "")
        self._response = self._send_request(start)
        self._position = self._response_position = start
        self._history = bytearray()  # the bytes just before _response_position
        # The base of a playlist's relative URLs.
        self.final_url = url if self._response.url == self._url else self._response.url
        self.content_type = self._response.headers.get_content_type()
        total = re.search(r"/(\d+)$", self._response.headers.get("Content-Range", ""))
        self.size = int(total[1]) if total else self._response.length  # None if it is not given
        self.supports_ranges = total is not None

    def read(self, size: int) -> bytes:
        """Return up to `size` bytes, as soon as there are any."""
        if self.supports_ranges and self._position >= (self.size or 0):
            return b""
        if not -len(self._history) <= self._position - self._response_position <= SHORT_SEEK_BYTES:
            self._response.close()
            self._response = self._send_request(self._position)
            self._response_position, self._history = self._position, bytearray()
        while self._position >= self._response_position:
            if not self._receive_bytes(max(size, self._position - self._response_position)):
                return b""
        start = len(self._history) - (self._response_position - self._position)
        content = bytes(self._history[start : start + size])
        self._position += len(content)
        del self._history[: max(0, start - SHORT_SEEK_BYTES * self.supports_ranges)]
        return content

    def _receive_bytes(self, size: int) -> bool:
        """Append up to `size` bytes to the history. Return False at the end of the response."""
        try:
            content = self._response.read1(size)
            if not content and self._response.length:
                raise EOFError
        except (OSError, HTTPException, EOFError) as error:
            cause = "it stalled" if isinstance(error, TimeoutError) else "the response is cut short"
            raise EdgesegError(f"Lost {self._description}: {cause}.") from None
        self._history += content
        self._response_position += len(content)
        return bool(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Set and return the position, as `io.IOBase.seek` does. It needs `supports_ranges`."""
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size or 0}
        self._position = origins[whence] + offset
        return self._position

    def close(self) -> None:
        self._response.close()

    def _send_request(self, start: int) -> HTTPResponse:
        byte_range = f"bytes={start}-{self._end - 1 if self._end else ''}"
        headers = {"Range": byte_range, "Accept": "*/*", "User-Agent": "edgeseg"}
        with self._wrap_open_errors():
            request = urllib.request.Request(self._url, headers=headers)
            response: Any = self._opener.open(request, timeout=live.OPEN_TIMEOUT_SECONDS)
        if start and response.status != HTTPStatus.PARTIAL_CONTENT:
            response.close()
            raise EdgesegError(f"{self._description} ignored the request for {byte_range}.")
        # urllib has one timeout for connecting and reading, and no public access to the socket.
        response.fp.raw._sock.settimeout(live.READ_TIMEOUT_SECONDS)
        return response

    @contextmanager
    def _wrap_open_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", None)
            cause = _describe_error(reason if isinstance(reason, OSError) else error)
            raise EdgesegError(
                f"Cannot open {self._description}: {cause}.", "Check its address and password."
            ) from None


def _describe_error(error: Exception) -> str:
    """Describe `error` without its text, which may hold parts of the URL."""
    if isinstance(error, urllib.error.HTTPError):
        error.close()
        return f"HTTP status {error.code}"
    if isinstance(error, TimeoutError):
        return f"no response in {live.OPEN_TIMEOUT_SECONDS:g} s"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    is_url_invalid = isinstance(error, ValueError | InvalidURL)
    return "the URL is not valid" if is_url_invalid else "the response is not valid HTTP"


class _HttpsHandler(urllib.request.AbstractHTTPHandler):
    """Loads certificates only when a URL needs them, and names the host that fails."""

    def __init__(self, tls: TlsConfig) -> None:
        super().__init__()
        self._tls = tls

    def https_open(self, request: urllib.request.Request) -> HTTPResponse:
        try:
            return self.do_open(HTTPSConnection, request, context=self._tls.context)
        except urllib.error.URLError as error:
            if isinstance(error.reason, ssl.SSLCertVerificationError):
                raise make_certificate_error(request.full_url, error.reason) from None
            raise

    https_request = urllib.request.AbstractHTTPHandler.do_request_


class _AuthenticationHandler(urllib.request.HTTPDigestAuthHandler):
    """Digest or Basic, tried once: urllib's five retries would lock a camera's account."""

    passwd: urllib.request.HTTPPasswordMgr

    def http_error_401(
        self, request: urllib.request.Request, response: Any, code: int, reason: str, headers: Any
    ) -> Any:
        user, password = self.passwd.find_user_password("", request.full_url)
        if user is None or request.has_header("Authorization"):
            return None
        response.close()
        for challenge in headers.get_all("WWW-Authenticate", []):
            if re.match(r"(?i)digest (?!.*algorithm=\"?sha-)", challenge):
                return self.retry_http_digest_auth(request, challenge)
        token = base64.b64encode(f"{user}:{password}".encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
        return self.parent.open(request, timeout=request.timeout)


def _build_opener(tls: TlsConfig, url: str, credentials: str) -> urllib.request.OpenerDirector:
    """Return an opener for HTTP and HTTPS only, which sends `credentials` only to `url`'s host."""
    passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    if credentials:
        user, _, password = credentials.partition(":")
        passwords.add_password(None, urlsplit(url).netloc, unquote(user), unquote(password))
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler(),
        urllib.request.HTTPHandler(),
        _HttpsHandler(tls),
        urllib.request.UnknownHandler(),
        _AuthenticationHandler(passwords),
        urllib.request.HTTPCookieProcessor(),
        urllib.request.HTTPRedirectHandler(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.HTTPErrorProcessor(),
    ):
        opener.add_handler(handler)
    return opener
