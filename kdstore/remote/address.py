"""A URL with all that is needed to read it. Its secrets go into requests, and nowhere else."""

import os
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from kdstore.common import options
from kdstore.common.urls import chain_of, is_url, without_secrets
from kdstore.errors import InputError

CACHE_SIZE = "10GB"
# The storage options that say where an object is, and can't say who is asking.
_PUBLIC_OPTIONS = frozenset({"account_name", "anon", "endpoint_url", "profile", "region_name", "requester_pays"})


def _public(given: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in given.items() if name in _PUBLIC_OPTIONS}
    kept = {name: without_secrets(value) if is_url(value) else value for name, value in kept.items()}
    inner = {name: _public(value) for name, value in given.items() if isinstance(value, Mapping) and name != "headers"}
    return kept | {name: value for name, value in inner.items() if value}


class Caching(NamedTuple):
    folder: str
    size: int


class Address:
    """`has_lost_secrets` says that this came out of a pickle, and that the original had more."""

    def __init__(
        self, url: str, storage_options: dict[str, Any], caching: Caching | None, has_lost_secrets: bool = False
    ) -> None:
        self.url, self.storage_options, self.caching = url, storage_options, caching
        self.name, self.has_lost_secrets = without_secrets(url), has_lost_secrets

    def __repr__(self) -> str:
        return f"<Address {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        public = _public(self.storage_options)
        has_lost = self.has_lost_secrets or (self.name, public) != (self.url, self.storage_options)
        return Address, (self.name, public, self.caching, has_lost)

    def __deepcopy__(self, memo: dict[int, Any]) -> Address:
        return self

    def child(self, name: str) -> Address:
        """Return the address of a file in this folder. A query string goes with it."""
        links = chain_of(self.url)
        first = next(number for number, link in enumerate(links) if "://" in link)
        folder, mark, query = links[first].partition("?")
        links[first] = f"{folder if folder.endswith('/') else folder + '/'}{name}{mark}{query}"
        return Address("::".join(links), self.storage_options, self.caching, self.has_lost_secrets)


def address_of(path: Any, storage_options: Any, cache: Any, cache_size: Any) -> Address | None:
    """Check the arguments of `open`. Returns None if `path` is no URL."""
    if not isinstance(storage_options, Mapping | None):
        raise InputError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    if not isinstance(cache, str | os.PathLike | None) or is_url(cache):
        raise InputError("cache must be the path of a local folder")
    if not is_url(path):
        if storage_options or cache is not None:
            raise InputError("storage_options and cache are for a URL, such as s3://bucket/index.h5, not for a path")
        return None
    size = int(options.memory_bytes(cache_size, "cache_size"))
    caching = None if cache is None else Caching(os.path.abspath(os.path.expanduser(os.fsdecode(cache))), size)
    return Address(path, dict(storage_options or {}), caching)


def refuse_url(path: Any) -> None:
    """Raise if a URL is about to be used as a local path, as it would be to write to it."""
    if isinstance(path, PurePath) and is_url(f"{(head := ''.join(path.parts[:1]))}//") and not os.path.exists(head):
        raise InputError(f"give a URL as a str: a Path has lost a slash of {head}//")
    if is_url(path):
        raise InputError(f"{without_secrets(path)} is a URL, which can only be read; write a local file, and upload it")
