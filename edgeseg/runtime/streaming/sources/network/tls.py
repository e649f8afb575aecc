"""Verifying the certificates of https:// and rtsps:// servers."""

import socket
import ssl
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

from edgeseg.errors import EdgesegError, get_first_line
from edgeseg.files import PathLike
from edgeseg.parameters import format_parameter
from edgeseg.runtime.streaming.sources import live
from edgeseg.runtime.streaming.sources.redaction import redact_url

DEFAULT_PORTS = {"https": 443, "rtsps": 322}


class TlsConfig:
    """The same trust settings for Python, which reads HTTPS, and FFmpeg, which reads RTSPS.

    Args:
        ca_file: PEM certificates to trust instead of the system's.
        insecure: whether to accept any certificate.
    """

    def __init__(self, ca_file: PathLike | None, insecure: bool) -> None:
        self._ca_file, self._insecure = ca_file, insecure
        if ca_file is not None and insecure:
            raise EdgesegError(
                f"{format_parameter('ca_file', str(ca_file))} and "
                f"{format_parameter('insecure', True)} are mutually exclusive.",
                "Give only one of them.",
            )

    @cached_property
    def context(self) -> ssl.SSLContext:
        """Python's TLS context. It is created on first use, since loading certificates is slow."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self._insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif self._ca_file is None:
            context.load_default_certs()
        else:
            try:
                context.load_verify_locations(self._ca_file)
            except OSError as error:
                raise EdgesegError(
                    f"{format_parameter('ca_file')} must be a file of PEM certificates; got "
                    f"{str(self._ca_file)!r} ({get_first_line(error)})."
                ) from error
        return context

    def get_ffmpeg_options(self) -> dict[str, str]:
        """Return the options that make FFmpeg's TLS protocol apply these settings."""
        if self._insecure:
            return {"tls_verify": "0"}
        if self._ca_file is not None:
            _ = self.context  # FFmpeg would not report that the file is invalid.
        # The GnuTLS in PyAV's wheels looks for the system's certificates only at Red Hat's path.
        ca_file = self._ca_file or _find_system_ca_file()
        return {"tls_verify": "1"} | ({"ca_file": str(ca_file)} if ca_file else {})

    def raise_if_untrusted(self, url: str) -> None:
        """Repeat the handshake with `url`'s server, since FFmpeg reports only an I/O error."""
        try:
            if (parts := urlsplit(url)).scheme not in DEFAULT_PORTS:
                return
            address = parts.hostname, parts.port or DEFAULT_PORTS[parts.scheme]
            with socket.create_connection(address, live.READ_TIMEOUT_SECONDS) as connection:
                self.context.wrap_socket(connection, server_hostname=parts.hostname).close()
        except ssl.SSLCertVerificationError as error:
            raise make_certificate_error(url, error) from None
        except (OSError, ValueError):
            return


def make_certificate_error(url: str, error: ssl.SSLCertVerificationError) -> EdgesegError:
    """Return the error for a server whose certificate is not trusted.

    Args:
        url: the server's URL. Only its scheme and host are shown.
        error: the verification failure.
    """
    cause = error.verify_message.rstrip(".")
    return EdgesegError(
        f"Cannot verify the certificate of {redact_url(url)}: {cause}.",
        f"Give its certificate authority with {format_parameter('ca_file')}, or skip verification "
        f"with {format_parameter('insecure', True)}.",
    )


def _find_system_ca_file() -> str | None:
    """OpenSSL's default, which SSL_CERT_FILE overrides, or else the bundle of Debian or Ubuntu."""
    candidates = ssl.get_default_verify_paths().cafile, "/etc/ssl/certs/ca-certificates.crt"
    return next((path for path in candidates if path and Path(path).is_file()), None)
