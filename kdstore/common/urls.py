"""Telling a URL, and showing one without its secrets."""

import re

_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")  # one letter would be a drive
# A password may hold a slash. The colon of a port or of an IPv6 address starts none, though the query may hold an @.
_LOGIN = re.compile(r"(?<=://)[^/?#]*@|(?<=://)[^/?@:\[]*:(?!\d+[/?])[^@]*@")
_CONTAINER = re.compile(r"abfss?://[^/:]*@")  # Azure puts a container's name where a login would be


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def chain_of(url: str) -> list[str]:
    """Split a URL such as zip://index.h5::s3://bucket/all.zip, whose first file system lies in the next."""
    return re.split(r"::(?=\w+://)", url)


def without_secrets(url: str) -> str:
    """Return a URL with no login, query string or fragment."""
    links = (link if _CONTAINER.match(link) else _LOGIN.sub("", link) for link in chain_of(url))
    return "::".join(re.split(r"[?#]", link, maxsplit=1)[0] for link in links)
