"""The command that makes a machine ready: compile."""

import click

import kdstore
from kdstore.cli import arguments, guidance
from kdstore.cli.console import report
from kdstore.cli.opening import opened


@guidance.command("site.h5")
@click.argument("paths", metavar="[INDEX]...", nargs=-1, type=click.Path(readable=False), callback=arguments.expanded)
@arguments.quiet
def compile(paths: tuple[str, ...]) -> None:
    """Compile now, so that later commands needn't wait.

    This covers ordinary work on indexes like those given, or else on flat 2-D, flat 3-D and earth.
    """

    def announce(progress: kdstore.Progress) -> None:
        if progress.done == 0:
            report(f"preparing {progress.stage}")

    kdstore.compile(*map(opened, paths), progress=announce)
    report("ready")
