"""Telling a URL from a path, and keeping its credentials out of everything that is shown or stored."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, unquote

_SCHEME = r"[A-Za-z][A-Za-z0-9+._-]+"
_URL = re.compile(rf"(?:{_SCHEME}::)*{_SCHEME}://")
_CHAIN = re.compile(rf"::(?={_SCHEME}(?:://|::))")
# A secret key is often pasted with its slashes. What follows the colon of ``host:8080/a@b`` is a port.
_USER = re.compile(r"(?!\[)[^/:?@]*:(?!\d*/)[^@]*@(?:[^/?@]*@)*|[^/?]*@")
_KEYED = re.compile(r"[A-Z0-9]{16,}:[^@]*@")  # ... unless an access key comes before it.
_CONTAINER_AS_USER = ("abfs", "abfss", "az", "wasb", "wasbs")
_SHORTEST_SECRET = 6  # Below this, blanking a text would only garble messages.


@dataclass(frozen=True, repr=False)
class UrlPart:
    """One URL of a chain such as ``zip://old::s3://bucket/all.zip``."""

    scheme: str
    user: str  # "name:password"
    path: str
    query: str

    @property
    def plain(self) -> str:
        return f"{self.scheme}://{self.path}" if self.scheme else self.path


@dataclass(frozen=True, repr=False)
class Url:
    """A URL that prints without its credentials. ``text`` is what the user gave, and only a driver may see it."""

    text: str

    def __str__(self) -> str:
        return "::".join(link.plain for link in self.links)

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    @property
    def links(self) -> list[UrlPart]:
        return [_link(piece) for piece in _CHAIN.split(self.text)]

    def parent(self) -> tuple["Url", str]:
        """Return the URL of the folder above, and this one's name in it."""
        first, *rest = _CHAIN.split(self.text)
        link = _link(first)
        above, _, name = link.path.rstrip("/").rpartition("/")
        start = f"{link.scheme}://{link.user and f'{link.user}@'}{above}{link.query and f'?{link.query}'}"
        return Url("::".join([start, *rest])), name

    def scrubbed(self, message: str) -> str:
        """Return a driver's message without this URL's credentials, or those of any URL in the message."""
        message = re.sub(rf"{_SCHEME}://[^\s'\"]+", lambda found: str(Url(found[0])), message)
        for link in self.links:
            texts = [link.query, *link.user.split(":", 1), *(value for _, value in parse_qsl(link.query))]
            for secret in sorted({*texts, *map(unquote, texts)}, key=len, reverse=True):
                if len(secret) >= _SHORTEST_SECRET:
                    message = message.replace(secret, "***")
        return message


def _link(text: str) -> UrlPart:
    scheme, separator, rest = text.partition("://")
    if not separator:
        return UrlPart("", "", text, "")
    found = _KEYED.match(rest) or _USER.match(rest)
    if found is None or (scheme.lower() in _CONTAINER_AS_USER and ":" not in found[0]):
        user = ""
    else:
        user, rest = found[0][:-1], rest[found.end() :]
    path, _, query = rest.partition("?")
    return UrlPart(scheme.lower(), user, path, query)


def parse_location(location: str | os.PathLike[str]) -> Path | Url:
    """Return what the user gave as a path or as a URL. A ``file://`` URL is a path."""
    text = os.fspath(location)
    if not _URL.match(text):
        return Path(text)
    if text.lower().startswith(("file://", "local://")) and not _CHAIN.search(text):
        path = text.partition("://")[2]
        path = path.removeprefix("localhost") if path.startswith("localhost/") else path
        return Path(path if os.path.lexists(path) else unquote(path))
    return Url(text)


def display_location(location: str | os.PathLike[str]) -> str:
    """Return a location as a message or a report may give it, without credentials."""
    text = os.fspath(location)
    return str(Url(text)) if _URL.match(text) else text
