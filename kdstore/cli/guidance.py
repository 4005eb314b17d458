"""What a command says about its own use: its page of help, and where a misplaced argument belongs."""

import inspect
from collections.abc import Callable
from typing import Any

import click

from kdstore.io import TextOptions

SEARCHED = "INDEX is an index, its URL, or a file of points to index for this run."


class _Command(click.Command):
    allow_extra_args = True  # so that `parse_args` is the one to refuse them

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            extra = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if any(error.option_name in option.opts for option in ctx.find_root().command.params):
                ctx.fail(f"{error.option_name} goes before the command's name")
            raise
        if extra and not ctx.resilient_parsing:
            takes_file = any("--from" in option.opts for option in self.params) and ctx.params["file"] is None
            advice = "name a file with --from, and " if takes_file else ""
            ctx.fail(f"unexpected argument ({' '.join(extra)}); {advice}put quotes around a value that has spaces")
        return extra

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the options for text files apart, since few runs need them."""
        sections: dict[bool, list[tuple[str, str]]] = {False: [], True: []}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                sections[option.name in TextOptions._fields].append(row)
        for is_for_text, rows in sections.items():
            if rows:
                with formatter.section("Text files, if their layout is guessed wrongly" if is_for_text else "Options"):
                    formatter.write_dl(rows)


def command(*examples: str, note: str = "", **options: Any) -> Callable[[Callable[..., Any]], click.Command]:
    """Make a command whose help has a `note`, and then `examples` of its arguments."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        made = click.command(cls=_Command, **options)(function)
        shown = "".join(f"\n  kdstore {made.name} {example}" for example in examples)
        made.help = "\n\n".join(filter(None, [inspect.cleandoc(made.help or ""), note, f"\b\nFor example:{shown}"]))
        return made

    return decorate
