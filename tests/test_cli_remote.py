"""Every command that only reads takes a URL."""

import numpy as np
import pytest
from click.testing import CliRunner
from servers import serving

import kdstore
from kdstore.cli import main

COMMANDS = [
    "nearest {} --point 0.5,0.5 -k 3",
    "within {} --point 0.5,0.5 --radius 0.1 --sort",
    "box {} --low 0,0 --high 0.2,0.2 --sort",
    "pairs {} {} --radius 0.01 --sort",
    "predict {} --point 0.5,0.5 --column kind",
    "info {}",
    "verify {}",
    "export {}",
    "tree {}",
    "plot {} -o picture.png",
]


@pytest.fixture
def server(path, rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kdstore.build(path, rng.random((500, 2)), values={"kind": np.array(["oak", "elm"] * 250)})
    with serving(tmp_path) as server:
        yield server


def run(line):
    return CliRunner().invoke(main, line.split())


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_a_command_prints_what_it_does_for_the_file(server, tmp_path, command):
    server.query = "sig=s3cr3t"
    remote = run("--cache kept " + command.replace("{}", f"{server.url()}?{server.query}"))

    assert remote.exit_code == 0, remote.output
    assert remote.stdout == run(command.replace("{}", "index.h5")).stdout.replace("index.h5", server.url())
    assert "s3cr3t" not in remote.output and any((tmp_path / "kept").iterdir())


def test_storage_options_reach_fsspec(server):
    server.query = "sig=1"

    assert "403" in run(f"info {server.url()}").stderr
    assert run(f'--storage-option params={{"sig":"1"}} info {server.url()}').exit_code == 0


@pytest.mark.parametrize("line", ["rebalance {}", "build {} index.h5", "--storage-option s3cr3t info {}"])
def test_a_refusal_shows_no_secret(server, line):
    result = run(line.replace("{}", f"{server.url()}?sig=s3cr3t"))

    assert result.exit_code and "s3cr3t" not in result.output and result.stderr.startswith("kdstore: error: ")


@pytest.mark.parametrize("index", ["index.h5", "-"])
@pytest.mark.parametrize(
    "command",
    ["nearest {} --point 0,0", "pairs {} --radius 1", "density {} --self --bandwidth 1", "thin {} --radius 1"],
)
def test_output_to_a_url_is_refused_without_its_secret(server, command, index):
    result = run(f"{command.format(index)} -o {server.url('out.csv')}?sig=s3cr3t")

    assert result.exit_code == 1 and "out.csv is a URL, which can only be read" in result.output


@pytest.mark.parametrize("line", ["{}", "info a.h5 {}"])
def test_a_usage_error_shows_no_secret(line):
    result = run(line.format("http://me:s3cr3t@127.0.0.1/index.h5?sig=s3cr3t"))

    assert result.exit_code == 2 and "127.0.0.1/index.h5" in result.output and "s3cr3t" not in result.output
