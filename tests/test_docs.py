"""The documentation's examples run, and the command reference lists what the commands take.

A page's blocks run in order, in one empty folder and one process, whose Python names they share.

- `console`: lines that start with `$ ` are run, and the lines after each are its standard output, in which
  `...` stands for anything. A command goes on after a final backslash.
- `python`: a doctest if it has `>>>`, and otherwise just run.
- Other blocks, such as `sh` and `text`, are not run.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pyarrow as pa
import pytest

import kdstore
from kdstore.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?P<indent> *)```(?P<kind>\w*)[^\n]*\n(?P<text>.*?)^(?P=indent)```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def run_console(text, place):
    for command, expected in COMMAND.findall(text):
        result = subprocess.run(["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True)
        assert result.returncode == 0, f"{place}: {command}\n{result.stderr}"
        pattern = ".*".join(map(re.escape, expected.rstrip().split("...")))
        assert re.fullmatch(pattern, result.stdout.rstrip(), re.DOTALL), f"{place}: {command}\ngave\n{result.stdout}"


def run_page(page):
    markdown, names = page.read_text(encoding="utf-8"), vars(sys.modules["__main__"])
    for block in BLOCK.finditer(markdown):
        line = markdown.count("\n", 0, block.start("text"))
        text, place = re.sub(f"(?m)^{block['indent']}", "", block["text"]), f"{page.name}, line {line}"
        if block["kind"] == "console":
            run_console(text, place)
        elif block["kind"] == "python" and re.search(r"(?m)^>>>", text):
            test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), line)
            test.globs = names
            assert not doctest.DocTestRunner(optionflags=FLAGS).run(test, clear_globs=False).failed, place
        elif block["kind"] == "python":
            exec(compile("\n" * line + text, str(page), "exec"), names)


def run_in_a_process(page, folder):
    code = f"__import__('test_docs').run_page(__import__('pathlib').Path({str(page)!r}))"
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")])),
        "PYTHONUTF8": "1",
        "MPLBACKEND": "agg",
    }
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_as_shown(page, tmp_path):
    result = run_in_a_process(page, tmp_path)

    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "block", ["console\n$ echo 12\n1", "console\n$ false", "python\n>>> 1 + 1\n3", "python\nassert 1 == 2"]
)
def test_a_wrong_example_is_caught(block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```text\nnot run\n```\n\n```{block}\n```\n")

    assert "AssertionError" in run_in_a_process(page, tmp_path).stderr


def test_the_command_reference_has_every_command_and_option_and_no_others():
    reference = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    usages = dict(re.findall(r"(?ms)^### ([\w-]+)\n+```text\n(.*?)```", reference))
    explained = " ".join(re.findall(r"(?m)^\| (`-.*?) \|", reference))

    text_options = " ".join(re.findall(r"(?m)^\| (`-.*?) \|", reference.split("## Text options")[1].split("\n## ")[0]))

    def options_in(text):
        text = text.replace("TEXT OPTIONS", text_options)
        return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", text))

    def options_of(command):
        options = [option for option in command.params if isinstance(option, click.Option)]
        return {name for option in options for name in [option.opts[0], *option.secondary_opts]}

    real = {name: options_of(command) for name, command in main.commands.items()}
    assert {name: options_in(usage) for name, usage in usages.items()} == real
    assert options_in(explained) - {"--output", "--quiet"} == set().union(*real.values())


def test_the_architecture_page_names_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"))

    assert [path for path in paths if not ((ROOT / "kdstore" / path).exists() or (ROOT / path).exists())] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def anchors(target):
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


@pytest.mark.parametrize("is_changed", [False, True], ids=["format 1", "format 2"])
def test_the_reader_on_the_format_page_reads_every_type_of_column(is_changed, tmp_path):
    blocks = BLOCK.finditer((ROOT / "docs" / "format.md").read_text(encoding="utf-8"))
    names = {}
    exec(next(block["text"] for block in blocks if "def read_rows" in block["text"]), names)
    path = shutil.copy(ROOT / "tests" / "data" / "format1_flat.h5", tmp_path)
    if is_changed:
        with kdstore.open(path, "r+", auto_rebalance=False) as index:
            index.drop_columns("int8")
            index.update({"remark": "long " * 60_000})  # enough for page checksums
            index.update({"text": None, "flag": True, "remark": "short"}, ids=[1, 71])

    def counted(column):
        return column.cast(pa.int64()) if pa.types.is_timestamp(column.type) else column

    ids, rows = zip(*sorted(names["read_rows"](path).items()), strict=True)
    index = kdstore.open(path)
    records = index.get(ids)
    assert len(ids) == len(index) and [point for point, _ in rows] == records.points.tolist()
    for name in index.columns:
        assert [columns[name] for _, columns in rows] == counted(records.arrow_column(name)).to_pylist(), name
