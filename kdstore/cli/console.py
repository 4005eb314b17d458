"""Everything said to the user that isn't a table: reports, notes, warnings and progress bars."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import click

from kdstore import Progress
from kdstore.common.messages import harmless

QUIET = "kdstore.quiet"  # keys of the click context's `meta`
_HELD = "kdstore.notes"


def _is_quiet() -> bool:
    return bool(click.get_current_context().meta.get(QUIET))


def _is_watched() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def say(line: str) -> None:
    """Print a line of the answer on standard output."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    click.echo(harmless(line).encode(encoding, "backslashreplace").decode(encoding))


def report(line: str) -> None:
    """Say what a command did, unless --quiet."""
    if not _is_quiet():
        say(line)


def warn(line: str) -> None:
    """Print a line on standard error, now, above any progress bar. Work goes on if nobody is reading."""
    bars = sys.modules.get("tqdm")
    with suppress(OSError), bars.tqdm.external_write_mode(sys.stderr) if bars else nullcontext():
        click.echo(f"kdstore: {harmless(line)}", err=True)


def note(line: str) -> None:
    """Remark on standard error, unless --quiet. Off a terminal, that waits for success: a failure is one line."""
    if _is_quiet():
        return
    if _is_watched():
        warn(line)
    else:
        click.get_current_context().meta[_HELD].append(line)


class _Listener(logging.Handler):
    def __init__(self, hear: Callable[[str], None]) -> None:
        super().__init__()
        self._hear = hear

    def emit(self, record: logging.LogRecord) -> None:
        self._hear(record.getMessage())


@contextmanager
def listening() -> Iterator[None]:
    """Pass on the library's log lines and warnings while a command runs."""
    meta = click.get_current_context().meta
    meta[_HELD] = []

    def explain_wait(line: str) -> None:  # from any thread, so without click's context
        if not meta.get(QUIET):
            warn(line)

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: warn(f"warning: {' '.join(str(message).split())}")
        for name, level, hear in [
            ("kdstore.files", logging.INFO, note),
            ("kdstore.compile", logging.WARNING, explain_wait),
        ]:
            logger, listener = logging.getLogger(name), _Listener(hear)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, listener)
            logger.setLevel(level)
            logger.addHandler(listener)
        yield
    for line in meta[_HELD]:
        warn(line)


@contextmanager
def progress_bars(wanted: bool = True) -> Iterator[Callable[[Progress], None]]:
    """Yield a `progress=` callback that draws a bar for each stage, if standard error is a terminal."""
    if not wanted or _is_quiet() or not _is_watched():
        yield lambda _: None
        return
    from tqdm import tqdm

    bar: Any = None

    def draw(progress: Progress) -> None:
        nonlocal bar
        if bar is None or bar.desc != progress.stage or progress.done < bar.n:
            if bar is not None:
                bar.close()
            bar = tqdm(desc=progress.stage, total=progress.total, unit=" rows", unit_scale=True, leave=False)
        bar.update(progress.done - bar.n)

    try:
        yield draw
    finally:
        if bar is not None:
            bar.close()
