"""Requests to the store behind a URL. Each is retried, and one that still fails raises ``TransferError``."""

import os
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, unquote

from numdiff.errors import NumdiffError
from numdiff.snapshot.storage.folder import FileSource
from numdiff.snapshot.storage.urls import Url

T = TypeVar("T")

_PAUSES = (0.25, 1.0, 4.0)  # Seconds before each further attempt. Drivers add retries of their own.
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "http": "aiohttp", "https": "aiohttp"}
_WEB = ("http", "https")
_LASTING = ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ParamValidationError")
_TRUTHS = {"true": True, "false": False}


class TransferError(NumdiffError):
    """The store did not answer, or refused. That says nothing about the snapshot, so it never becomes a finding."""


class Connection:
    """A connection to the store behind one URL.

    Paths are relative to the URL, and ``""`` is the URL itself. Reading an absent file raises
    ``FileNotFoundError``.
    """

    def __init__(self, url: Url) -> None:
        self.url = url
        self._links = url.links
        self._web = self._links[0].scheme in _WEB
        # The local copy of each file that a web server sends only whole.
        self._downloads: dict[str, str] = {}

    def describe(self, path: str) -> str:
        return f"{str(self.url).removesuffix('/')}/{path}" if path else str(self.url)

    def info(self, path: str) -> dict[str, Any]:
        info = self._ask("read", path, lambda system, where: system.info(where))
        if self._web and info["size"] is None:  # The server streams it, or compresses it unasked.
            return {**info, "size": os.path.getsize(self._downloaded(path))}
        return info

    def sizes(self, folder: str, *, below: bool) -> dict[str, int]:
        """Return the size of each file in ``folder``, or with ``below`` at any depth. A web server lists no files."""

        def listing(system: Any, where: str) -> list[dict[str, Any]]:
            return list(system.find(where, detail=True).values()) if below else system.ls(where, detail=True)

        try:
            found = [] if self._web else self._ask("list", folder, listing)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        root = self._opened[1].strip("/")
        files = (each for each in found if each["type"] == "file" and not each["name"].endswith("/"))
        return {each["name"].lstrip("/").removeprefix(root).lstrip("/"): each["size"] for each in files}

    def read(self, path: str, start: int, stop: int) -> bytes:
        def ranged(system: Any, where: str) -> bytes | None:
            data = system.cat_file(where, start=start, end=stop)
            if len(data) > stop - start and self._web:
                return None
            if len(data) > stop - start:
                raise NotImplementedError("the server does not answer requests for a range of bytes")
            if len(data) < stop - start:
                raise OSError(f"{len(data):,} of {stop - start:,} bytes arrived")
            return data

        if path not in self._downloads and (data := self._ask("read", path, ranged)) is not None:
            return data
        return FileSource(self._downloaded(path), 0).read(start, stop).tobytes()

    def _downloaded(self, path: str) -> str:
        """Return a temporary copy of a file, which lasts as long as this connection."""
        if path not in self._downloads:
            copy = os.path.join(self._scratch, uuid.uuid4().hex)
            self._ask("read", path, lambda system, where: system.get_file(where, copy))
            self._downloads[path] = copy
        return self._downloads[path]

    @cached_property
    def _scratch(self) -> str:
        folder = tempfile.mkdtemp(prefix="numdiff-download-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def read_small(self, path: str) -> bytes | None:
        """Return a whole file, or None if there is no such file."""
        try:
            return self._ask("read", path, lambda system, where: system.cat_file(where))
        except FileNotFoundError:
            return None

    def write(self, path: str, data: bytes) -> None:
        self._store(path, len(data), lambda system, where: system.pipe_file(where, data))

    def upload(self, path: str, file: Path) -> None:
        self._store(path, file.stat().st_size, lambda system, where: system.put_file(str(file), where))

    def copy(self, source: str, path: str, size: int) -> None:
        """Copy a file within the store."""
        self._store(path, size, lambda system, where: system.cp_file(self._where(source), where))

    def remove(self, path: str) -> None:
        try:
            self._ask("remove", path, lambda system, where: system.rm_file(where))
        except FileNotFoundError:
            return

    def _store(self, path: str, size: int, send: Callable[[Any, str], object]) -> None:
        def sent(system: Any, where: str) -> None:
            # In an object store this would make the bucket, whose name may be a slip.
            if not system.async_impl:
                system.makedirs(where.rpartition("/")[0], exist_ok=True)
            send(system, where)
            if (stored := system.info(where)["size"]) != size:
                raise OSError(f"{stored:,} of {size:,} bytes arrived")

        if self._web:
            raise NumdiffError(f"cannot write to {self.url}: a web address can only be read")
        try:
            self._ask("write", path, sent)
        except FileNotFoundError as error:
            raise self._failure("write", path, error, 1) from None

    def _ask(self, verb: str, path: str, request: Callable[[Any, str], T]) -> T:
        system, attempts = self._opened[0], 0
        while True:
            attempts += 1
            try:
                return request(system, self._where(path))
            except Exception as error:  # Every driver has exceptions of its own.
                cause = _cause(error, web=any(link.scheme in _WEB for link in self._links))
                if isinstance(cause, FileNotFoundError | NotADirectoryError):
                    raise FileNotFoundError(self.url.scrubbed(str(cause))) from None
                if attempts > len(_PAUSES) or _is_lasting(cause):
                    raise self._failure(verb, path, cause, attempts) from None
            time.sleep(_PAUSES[attempts - 1])

    def _failure(self, verb: str, path: str, error: BaseException, attempts: int) -> TransferError:
        tried = f" in {attempts} attempts" if attempts > 1 else ""
        said = self.url.scrubbed(str(error).strip() or type(error).__name__)
        return TransferError(f"cannot {verb} {self.describe(path)}{tried}: {said}")

    def _where(self, path: str) -> str:
        root, link = self._opened[1], self._links[0]
        if self._web:
            return f"{root.rstrip('/')}{path and f'/{quote(path)}'}{link.query and f'?{link.query}'}"
        return f"{root.rstrip('/')}/{path}" if root and path else root or path

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        """The file system, and the URL's path in it."""
        import fsspec

        # A listing from earlier in this process may no longer hold.
        options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
        try:
            target = self._target(options)
            if len(self._links) == 1 and (scheme := self._links[0].scheme) in _DRIVERS:
                settings = frozenset(os.environ.items()), os.getpid(), repr(fsspec.config.conf)
                return _shared(scheme, frozenset(options.items()), settings), fsspec.core.strip_protocol(
                    target
                )
            system, root = fsspec.core.url_to_fs(target, **options)
        except ImportError as error:
            missing = [link.scheme for link in self._links if link.scheme in _DRIVERS]
            need = f"pip install {_DRIVERS[missing[-1]]}" if missing else self.url.scrubbed(str(error))
            raise NumdiffError(f"{self.url} needs a driver that is not installed: {need}") from None
        except Exception as error:
            raise NumdiffError(f"cannot open {self.url}: {self.url.scrubbed(str(error))}") from None
        return system, root

    def _target(self, options: dict[str, Any]) -> str:
        """Return the URL as fsspec takes it, and add the settings in the user's URL to ``options``."""
        link = self._links[0]
        if len(self._links) > 1:
            options |= {each.scheme: _web_options() for each in self._links if each.scheme in _WEB}
            return self.url.text
        if self._web:
            options["encoded"] = True  # A signature in the query must arrive as it is.
        else:
            options |= {name: _TRUTHS.get(value.lower(), value) for name, value in parse_qsl(link.query)}
        if link.user and _DRIVERS.get(link.scheme) == "s3fs":
            options["key"], _, options["secret"] = map(unquote, link.user.partition(":"))
        elif link.user:
            return f"{link.scheme}://{link.user}@{link.path}"
        return link.plain


@lru_cache(4)
def _shared(scheme: str, options: frozenset[tuple[str, Any]], settings: object) -> Any:
    """Return a cached client, since one takes long to make. fsspec's own cache would outlive a change of
    ``settings``.
    """
    import fsspec

    return fsspec.filesystem(scheme, **dict(options), **(_web_options() if scheme in _WEB else {}))


def _web_options() -> dict[str, Any]:
    """Return the options of fsspec's web driver, which keep those in the user's configuration of fsspec."""
    import fsspec.config

    given = {name: value for scheme in _WEB for name, value in fsspec.config.conf.get(scheme, {}).items()}
    return {
        "client_kwargs": {"trust_env": True, **given.get("client_kwargs", {})},  # The proxy variables.
        # A range of a compressed answer is a range of the compressed bytes, if the server honours it at all.
        "headers": {"Accept-Encoding": "identity", **given.get("headers", {})},
    }


def _cause(error: BaseException, *, web: bool) -> BaseException:
    """Return the real cause of an error. fsspec's web driver says "not found" whatever went wrong."""
    cause = error.__cause__
    if not web or not isinstance(error, FileNotFoundError) or cause is None:
        return error
    return error if getattr(cause, "status", None) in (404, 410) else cause


def _is_lasting(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError | NotImplementedError | TypeError)
        or type(error).__name__ in _LASTING
        or getattr(error, "status", None) in (401, 403, 407)
    )
