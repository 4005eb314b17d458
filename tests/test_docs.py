"""The documentation's examples run, and the command reference lists what the commands take.

A page's blocks run in order, in one empty folder and one process, whose Python names they share.

- `console`: lines that start with `$ ` are run, and the lines after each are its standard output, in which
  `...` stands for anything. A command goes on after a final backslash.
- `python`: a doctest if it has `>>>`, and otherwise just run.
- Other blocks, such as `sh` and `text`, are not run.

The commands on the README's first screen, and the examples in `--help`, run on the guides' sample files.
"""

import contextlib
import doctest
import glob
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import geopandas
import laspy
import pyarrow as pa
import pytest
from astropy.table import Table
from click.testing import CliRunner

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


def blocks_of(name, kind):
    return [
        found["text"] for found in BLOCK.finditer((ROOT / name).read_text(encoding="utf-8")) if found["kind"] == kind
    ]


def run_commands(text):
    commands = re.findall(r"(?m)^ *kdstore (.*)", text)
    assert commands
    for command in commands:
        words = [
            name for word in shlex.split(command) for name in (sorted(glob.glob(word)) if "*." in word else [word])
        ]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0, f"{command}\n{result.stderr}"


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    with contextlib.chdir(folder):
        for guide in ("lidar", "places", "crossmatch"):
            exec(blocks_of(f"docs/guide-{guide}.md", "python")[0], {})
    (folder / "airports.csv").write_text("code,lat,lon\nKEF,63.985,-22.606\nWDH,-22.480,17.471\n")
    return folder


@pytest.fixture
def among_samples(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "samples"))


def test_the_readme_starts_with_commands_whose_output_other_tools_open(among_samples):
    run_commands(blocks_of("README.md", "sh")[0])

    cloud = laspy.read("normals.laz")
    assert (len(cloud), cloud.header.parse_crs().to_epsg()) == (60_000, 2154) and cloud.normal_z.max() == 1
    assert geopandas.read_file("nearest.gpkg")["name"].tolist() == ["Reykjavík", "Windhoek"]
    assert Table.read("matches.fits")["id"].tolist() == [*range(900), *[None] * 100]


@pytest.mark.parametrize("name", [name for name in main.commands if name != "compile"])  # which takes a minute
def test_the_examples_in_a_commands_help_run(among_samples, name):
    kdstore.build("towns.h5", "towns.csv").close()
    if name != "build":
        kdstore.build("site.h5", "tile1.laz", source_column="source").close()

    run_commands(CliRunner().invoke(main, [name, "--help"]).stdout.split("For example:")[1].split("Options:")[0])


def test_the_extras_are_those_of_the_project():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    cells = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs" / "install.md").read_text(encoding="utf-8"))

    assert set(re.findall(r"\w+", " ".join(cells))) == set(extras)


def test_the_changelog_has_this_version_and_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")

    assert f"\n## {kdstore.__version__}\n" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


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
