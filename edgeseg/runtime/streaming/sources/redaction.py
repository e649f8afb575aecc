"""Removing passwords and other secrets from messages."""

import re

SECRET_NAME_PATTERN = r"(?i:pw|pass|token|secret|key|auth|header|cookie|streamid)[\w-]*\s*=\s*"
SECRET_VALUE_PATTERN = rf"(?:{SECRET_NAME_PATTERN}|\w+://)(.+)"  # any part of a URL may be secret


def redact_url(url: str) -> str:
    """Return only the scheme and host of `url`, since a path or a query may hold a password."""
    scheme, _, remainder = url.partition("://")
    credentials, _, remainder = remainder.rpartition("@")
    host = re.match(r"([\w.-]*|\[[\w:.%]*\])(:\d+)?(?=[/?#]|$)", remainder)
    # After a slash, an @ may be inside a password, so the text after it may not be the host.
    return f"{scheme}://{host[0] if host and not re.search('[/?]', credentials) else '...'}"


def redact_secrets(message: str, tokens: list[str]) -> str:
    """Return `message` with URLs redacted, and without the values of secret properties.

    Args:
        message: an error message from GStreamer.
        tokens: the pipeline's tokens, which hold the values to remove.
    """
    for token in tokens:
        if secret := re.search(SECRET_VALUE_PATTERN, token):
            message = message.replace(secret[1], "...")
    return re.sub(r"""\w+://[^\s"]+""", lambda url: redact_url(url[0]), message)
