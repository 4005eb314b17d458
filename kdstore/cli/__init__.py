"""The `kdstore` command. Each subcommand mirrors a method of `Index`.

Start-up time is most of a small query, so pyarrow, tqdm and matplotlib are imported where they are used.
"""

import atexit
import gc
from typing import Any

import click

import kdstore
from kdstore.cli import answering, changing, compiling, inspecting, predicting, searching
from kdstore.cli.console import listening
from kdstore.cli.failures import failures_reported
from kdstore.cli.opening import url_options
from kdstore.system import host


class _Program(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        host.prepare_streams()
        # On Windows click would expand every argument, even --carry '*' or a filter. Lists of files see to themselves.
        kwargs["windows_expand_args"] = False
        return super().main(*args, **kwargs)

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        with failures_reported():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        with failures_reported(), listening():
            return super().invoke(ctx)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    "kdstore",
    cls=_Program,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 100},
    commands=[
        changing.build,
        changing.append,
        changing.delete,
        changing.update,
        changing.rebalance,
        searching.nearest,
        searching.within,
        searching.box,
        searching.pairs,
        predicting.predict,
        answering.aggregate,
        answering.density,
        answering.shape,
        answering.count_pairs,
        answering.cluster,
        answering.thin,
        inspecting.info,
        inspecting.verify,
        inspecting.export,
        inspecting.tree,
        inspecting.plot,
        compiling.compile,
    ],
)
@click.version_option(kdstore.__version__, message="kdstore %(version)s")
@url_options
def main(**_: Any) -> None:
    """Index the points in your files, and search them without loading them.

    Start with build. Each command's --help has examples.
    """
    atexit.register(gc.freeze)  # or Python looks through every library's objects for garbage as it exits
