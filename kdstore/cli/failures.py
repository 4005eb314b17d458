"""How a command ends when it doesn't succeed: one line, and an exit status."""

import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import click

from kdstore.cli.console import warn
from kdstore.common.urls import without_secrets
from kdstore.errors import ArgumentError, KDStoreError, ResultTooLargeError
from kdstore.system import host, signals

_SHORT_OPTIONS = {"p": "--norm", "k": "-k"}
_URL = re.compile(r"\w+://[^\s')]+")  # click quotes the arguments that it refuses


@contextmanager
def failures_reported() -> Iterator[None]:
    """Turn every failure that isn't a bug into an exit."""
    try:
        with signals.unwinding(signals.STOPS):
            yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "kdstore"
        message = _URL.sub(lambda url: without_secrets(url[0]), " ".join(error.format_message().split()))
        _exit(2, f"error: {message} (see {command} --help)")
    except KeyboardInterrupt:
        _drop_output()
        _exit(128 + signal.SIGINT, "interrupted")
    except ResultTooLargeError as error:  # its advice is for Python
        _exit(1, f"error: {error.shortfall}; lower -k, or leave out --sort or --probabilities")
    except ArgumentError as error:
        option = _SHORT_OPTIONS.get(error.argument, f"--{error.argument.replace('_', '-')}")
        _exit(1, f"error: {option} {error.rule}")
    except KDStoreError as error:
        _exit(1, f"error: {error}")
    except MemoryError:
        _exit(1, "error: out of memory; lower --memory or -k, or narrow the output with --columns")
    except OSError as error:
        is_read_enough = host.is_broken_pipe(error)  # the reader has all that it wants
        _drop_output()
        if is_read_enough:
            _exit(0)
        _exit(1, f"error: {error.filename or 'standard output'}: {error.strerror or error}")


def _exit(status: int, message: str = "") -> NoReturn:
    if message:
        warn(message)
    raise click.exceptions.Exit(status)


def _drop_output() -> None:
    """Discard what is still buffered. Python would flush it at exit, and fail or block again."""
    with suppress(OSError, AttributeError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
