"""One request for a range of bytes, in each kind of fsspec file system.

fsspec's own `cat_file` returns just bytes. Over HTTP it would download a whole file from a server that ignores ranges,
and it drops the ETag, without which each round would need another to prove that the object stayed the same. So HTTP and
S3 are asked through the clients that fsspec has set up, and the rest through `cat_file`.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from kdstore.common.urls import chain_of
from kdstore.errors import InputError, MissingExtraError, import_extra
from kdstore.remote.address import Address

CONNECTIONS = 64  # requests under way at a time
NOT_SATISFIABLE = 416


class ByteRange(NamedTuple):
    start: int
    stop: int


class Reply(NamedTuple):
    data: bytes  # shorter than was asked for only if the object ends there
    version: str | None = None  # the ETag


class BadStatus(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class RangesIgnored(Exception):
    """The server began to send the whole object."""


class ShortRead(Exception):
    """A reply wasn't the range that was asked for."""


Getter = Callable[[ByteRange], Awaitable[Reply]]


def getter_for(address: Address) -> Getter:
    fsspec = import_extra("fsspec", "remote")
    protocol, given = address.url.partition("://")[0].lower(), address.storage_options
    if len(chain_of(address.url)) > 1:
        protocol = ""
    get, settings = _get_any, given
    if protocol in ("http", "https"):
        import_extra("aiohttp", "remote")
        get, settings = _get_http, {"encoded": "?" in address.url, **given}  # quoting it anew would spoil a signature
    elif protocol in ("s3", "s3a"):
        import_extra("s3fs", "remote")
        ours = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        theirs = given.get("config_kwargs") or fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        get, settings = _get_s3, {**given, "config_kwargs": ours | theirs}
    elif protocol and protocol not in fsspec.available_protocols():
        raise InputError(f"can't read {address.name}: fsspec knows no protocol {protocol!r}")
    try:
        if get is _get_http:  # `url_to_fs` would cut the URL at any "::", as in an IPv6 address or a signature
            system, path = fsspec.filesystem(protocol, **settings), address.url
        else:
            system, path = fsspec.core.url_to_fs(address.url, **settings)
        return lambda span: get(system, path, span)
    except ImportError as error:
        failure: Exception = MissingExtraError(f"can't read {address.name}: {error}")
    except Exception as error:  # its text may hold a secret
        failure = InputError(
            f"can't read {address.name}: fsspec refused the URL or the storage options with {type(error).__name__}"
        )
    raise failure


def _range_header(span: ByteRange) -> str:
    return f"bytes={span.start}-{span.stop - 1}"


def _promised(span: ByteRange, content_range: str | None, length: int | None) -> int:
    """Return the size that the body must have, given a reply's headers."""
    if content_range is None:
        if span.start == 0 and length is not None and length <= span.stop:  # the range is all of the object
            return length
        raise RangesIgnored
    found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", content_range.strip())
    stop = min(span.stop, int(found[3])) if found and found[3] != "*" else span.stop
    if not found or (int(found[1]), int(found[2]) + 1) != (span.start, stop):
        raise ShortRead
    return stop - span.start


def _whole(data: bytes, size: int, version: str | None) -> Reply:
    if len(data) != size:
        raise ShortRead
    return Reply(data, version)


async def _get_http(system: Any, path: str, span: ByteRange) -> Reply:
    headers = {**system.kwargs.get("headers", {}), "Range": _range_header(span), "Accept-Encoding": "identity"}
    session = await system.set_session()
    async with session.get(system.encode_url(path), **system.kwargs | {"headers": headers}) as reply:
        if reply.status == NOT_SATISFIABLE:
            return Reply(b"")
        if reply.status not in (200, 206):
            raise BadStatus(reply.status)
        size = _promised(span, reply.headers.get("Content-Range"), reply.content_length)
        return _whole(await reply.read(), size, reply.headers.get("ETag"))


async def _get_s3(system: Any, path: str, span: ByteRange) -> Reply:
    from botocore.exceptions import ClientError

    bucket, key, version = system.split_path(path)
    await system.set_session()
    client, extras = await system.get_s3(bucket), system.req_kw | ({"VersionId": version} if version else {})
    extras |= {name: value for name, value in system.s3_additional_kwargs.items() if name.startswith("SSECustomer")}
    try:
        reply = await client.get_object(Bucket=bucket, Key=key, Range=_range_header(span), **extras)
    except ClientError as error:
        if (status := error.response["ResponseMetadata"]["HTTPStatusCode"]) == NOT_SATISFIABLE:
            return Reply(b"")
        raise BadStatus(status) from None
    try:
        size = _promised(span, reply.get("ContentRange"), reply.get("ContentLength"))
        return _whole(await reply["Body"].read(), size, reply.get("ETag"))
    finally:
        reply["Body"].close()


async def _get_any(system: Any, path: str, span: ByteRange) -> Reply:
    if system.async_impl:
        data = await system._cat_file(path, start=span.start, end=span.stop)  # fsspec's name for the coroutine
    else:
        data = await asyncio.to_thread(system.cat_file, path, start=span.start, end=span.stop)
    if len(data) > span.stop - span.start:
        raise RangesIgnored
    if len(data) == span.stop - span.start:
        return Reply(data)
    system.invalidate_cache()
    return _whole(data, max(min(await asyncio.to_thread(system.size, path), span.stop) - span.start, 0), None)
