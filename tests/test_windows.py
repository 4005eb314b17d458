"""Windows neither replaces nor truncates a mapped file, and its shell leaves wildcards to the program.

These run everywhere, with those rules enforced at the seam: Wine lets a mapped file be truncated.
"""

import ast
import contextlib
import errno
import gc
import gzip
import itertools
import os
import re
import subprocess
import sys
import time
import weakref
from pathlib import Path

import posix_only
import pytest
from click.testing import CliRunner
from storage_checks import SMALL_MEMORY, beside, contents, expected, finish, labelled, plain_contents, start, stored

import kdstore
from kdstore.changes import policy
from kdstore.cli import main
from kdstore.store import groups
from kdstore.store.stores import FileStore
from kdstore.system import dacl, disk, host
from kdstore.system.files import NewFile
from kdstore.system.mapping import FileMap

only_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows itself")


@pytest.fixture(autouse=True)
def rules(monkeypatch):
    maps, (map_file, truncate, rename) = weakref.WeakKeyDictionary(), (host.map_file, disk.truncate, disk.rename)

    def is_mapped(status):
        return any(os.path.samestat(status, own) for own in list(maps.values()))

    def noting(owner, descriptor, *place):
        maps[owner] = os.fstat(descriptor)
        return map_file(owner, descriptor, *place)

    def truncating(descriptor, size):
        assert not is_mapped(os.fstat(descriptor)), "a mapped file was truncated"
        truncate(descriptor, size)

    def renaming(folder, source, target, overwrite):
        if overwrite and host.exists(folder, target) and is_mapped(host.status(folder, target)):
            raise OSError(errno.EBUSY, "it is open")
        rename(folder, source, target, overwrite)

    monkeypatch.setattr(host, "PINS_MAPPED_FILES", True)
    monkeypatch.setattr(host, "EXPANDS_WILDCARDS", False)
    monkeypatch.setattr(host, "map_file", noting)
    monkeypatch.setattr(disk, "truncate", truncating)
    if sys.platform != "win32":
        monkeypatch.setattr(disk, "rename", renaming)


@pytest.fixture
def index(path):
    index = kdstore.build(path, labelled(range(3000)), memory=SMALL_MEMORY)  # which spills
    index.delete(range(2900, 3000))
    return index


def test_a_rebalance_on_its_own_reclaims_the_space(index, path, caplog):
    index.nearest([1, 2]), index.count_within([1, 2], 3, where="number > 5")  # what these cache mustn't pin the file
    before = path.stat()
    index.rebalance()

    assert path.stat().st_size < before.st_size and not os.path.samestat(before, path.stat())
    assert contents(index) == stored(path) == plain_contents(path) == expected(range(2900))
    assert beside(path) == [] and "dead space" not in caplog.text


@pytest.mark.parametrize("change", ["delete", "update", "transaction"])
def test_a_change_that_leaves_the_file_mostly_dead_reclaims_the_space_at_once(index, path, monkeypatch, change):
    monkeypatch.setattr(policy, "is_mostly_dead", lambda _: True)
    before = path.stat()
    with index.transaction() if change == "transaction" else contextlib.nullcontext():
        index.update({"number": -1}, where="number < 9") if change == "update" else index.delete(where="number < 900")

    assert not os.path.samestat(before, path.stat()) and contents(index) == stored(path) and beside(path) == []


@pytest.mark.parametrize("holder", ["index", "result"])
def test_a_rebalance_beside_a_reader_commits_inside_and_leaves_the_space_for_later(index, path, holder, caplog):
    reader = kdstore.open(path) if holder == "index" else index.get([5, 2000])
    index.delete(range(1000))
    index.rebalance()
    size = path.stat().st_size

    assert "is in use" in caplog.text and beside(path) == []
    assert contents(index) == stored(path) == plain_contents(path) == expected(range(1000, 2900))
    assert contents(reader) == expected(range(2900)) if holder == "index" else reader["number"].tolist() == [5, 2000]

    del reader
    index.rebalance()
    assert path.stat().st_size < size / 2 and stored(path) == expected(range(1000, 2900))


@only_windows
def test_a_reader_in_another_process_costs_no_copy_and_its_end_frees_the_space(index, path, monkeypatch):
    script = """
        index = kdstore.open(path)
        print("open")
        input()
        assert contents(index) == expected(range(2900))
        index.refresh()
        assert contents(index) == expected(range(1000, 2900))
    """
    reader = start(script, path)
    assert reader.stdout.readline() == "open\n"
    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "_new_file", None)
        index.delete(range(1000))
        for _ in range(5):
            index.rebalance()
    size = path.stat().st_size
    print(file=reader.stdin, flush=True)
    finish(reader)

    index.delete([1000])
    assert path.stat().st_size < size / 2 and stored(path) == expected(range(1001, 2900))


@pytest.mark.parametrize("is_pinned", [False, True])
def test_many_commits_keep_the_file_small_or_else_make_few_copies_in_vain(path, monkeypatch, is_pinned):
    monkeypatch.setattr(policy, "DEAD_FLOOR", 10_000)
    index, moves, move = kdstore.build(path, labelled(range(100))), [], FileStore.move
    reader, size = kdstore.open(path) if is_pinned else None, path.stat().st_size
    monkeypatch.setattr(FileStore, "move", lambda *arguments: moves.append(move(*arguments)) or moves[-1])
    for number in range(100, 160):
        index.append(labelled([number]))

    if is_pinned:
        assert 0 < len(moves) < 8 and not any(moves) and len(reader) == 100
    else:
        assert all(moves) and path.stat().st_size < 6 * size
    assert stored(path) == expected(range(160)) and beside(path) == []


def test_a_build_replaces_an_open_index_from_inside_but_a_copy_is_refused(index, path):
    with pytest.raises(kdstore.StorageError, match="it is open"):
        kdstore.build(None, labelled(range(5))).save(path, overwrite=True)
    kdstore.build(path, labelled(range(7)), overwrite=True)

    assert contents(index) == expected(range(2900))
    with pytest.raises(kdstore.StaleIndexError):
        index.refresh()
    gc.collect()
    assert stored(path) == plain_contents(path) == expected(range(7)) and beside(path) == []


@pytest.mark.parametrize("change", ["append", "rebalance"])
def test_a_failure_at_any_step_truncates_nothing_and_leaves_no_trailer_to_mistake(path, monkeypatch, change):
    index = kdstore.build(path, labelled(range(50)))
    for failing in itertools.count():
        steps = itertools.count()

        def failing_once(real, failing=failing, steps=steps):
            def call(*arguments, **options):
                if next(steps) == failing:
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
                return real(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("sync", "rename"):
                patch.setattr(disk, name, failing_once(getattr(disk, name)))
            try:
                index.append(labelled([50])) if change == "append" else index.rebalance()
                break
            except kdstore.StorageError as error:
                assert error.errno == errno.EIO
        assert contents(index) == stored(path) == expected(range(50))
        if change == "append":
            headless = path.with_name("headless.h5")
            headless.write_bytes(bytes(48) + path.read_bytes()[48:])
            with contextlib.suppress(kdstore.FormatError):  # refused, or else the old state
                assert stored(headless) == expected(range(50))
            gc.collect()
            headless.unlink()
    assert failing > 1 and stored(path) == expected(range(50 + (change == "append")))


@only_windows
def test_a_killed_writer_loses_no_acknowledged_point_and_leaves_no_lock(path):
    kdstore.build(path, labelled(range(10))).close()
    script = """
        index = kdstore.open(path, "r+", timeout=30)
        while True:
            print(index.append(labelled(range(index.next_id, index.next_id + 10))).stop)
            index.rebalance()
    """
    for commits in (1, 2, 3):
        with start(script, path) as writer:
            acknowledged = [int(writer.stdout.readline()) for _ in range(commits)]
            time.sleep(0.01 * commits)
            writer.kill()
        rows = stored(path)
        assert len(rows) >= acknowledged[-1] and rows == plain_contents(path) == expected(range(len(rows)))
    kdstore.open(path, "r+").rebalance()
    assert beside(path) == []


@only_windows
def test_writers_stay_out_while_the_lock_is_handed_over(index, path):
    with host.keeping_writers_out(str(path)), pytest.raises(kdstore.IndexLockedError):
        kdstore.open(path, "r+", timeout=0).delete([1])

    assert index.delete([1]) == 1 and beside(path) == []


def make_private(path):
    if host.HAS_MODES:
        return path.chmod(0o600)
    with path.open("rb") as file:
        host.restrict(file.fileno(), None, [dacl.Dacl(())])


def is_public(file):
    """Under Wine, Everyone may read a new file. On Windows, the folder has been told to allow that."""
    return any(rule.who == dacl.EVERYONE for rule in host.dacl_of(str(file) if isinstance(file, Path) else file).rules)


@pytest.fixture
def public_folder(tmp_path):
    if sys.platform == "win32":
        subprocess.run(["icacls", tmp_path, "/grant", "*S-1-1-0:(OI)R"], capture_output=True, check=True)


@only_windows
@pytest.mark.parametrize("name", ["saved.h5", "built.h5", "out.csv", "out.gpkg", "out.png"])
def test_what_is_made_from_a_private_index_is_private(public_folder, index, path, name):
    def write(target):
        if name == "built.h5":
            kdstore.build(target, path, overwrite=True).close()
        elif name == "saved.h5":
            index.save(target, overwrite=True)
        elif name == "out.png":
            assert CliRunner().invoke(main, ["plot", str(path), "-o", str(target)]).exit_code == 0
        else:
            index.export(target)

    old, new = path.with_name(name), path.with_name(f"new {name}")
    write(old)
    assert is_public(old)
    make_private(path)
    write(old), write(new)

    assert not is_public(old) and not is_public(new) and beside(path) == sorted([old.name, new.name])


@only_windows
def test_a_private_index_stays_private_and_its_drafts_are_from_the_start(public_folder, index, path, monkeypatch):
    make_private(path)
    before, seen = path.stat(), []
    monkeypatch.setattr(NewFile, "_restrict", lambda new: seen.append(is_public(new.descriptor)))
    index.rebalance()

    assert set(seen) == {False} and not is_public(path) and not os.path.samestat(before, path.stat())


@only_windows
def test_the_cache_for_urls_is_private(public_folder, index, path):
    kdstore.open(path.as_uri(), cache=path.parent).verify()

    assert [is_public(file) for file in path.parent.glob("kdstore-cache-*")] == [False, False]


def test_private_rows_are_not_committed_inside_a_file_that_others_may_read(public_folder, index, path):
    private = path.with_name("private.h5")
    kdstore.build(private, labelled(range(7))).close()
    path.chmod(0o644)
    make_private(private)
    with pytest.raises(kdstore.StorageError, match="it is open"):
        kdstore.build(path, private, overwrite=True)

    assert stored(path) == expected(range(2900))


@only_windows
def test_a_temporary_file_is_shared_with_nobody_and_lasts_as_long_as_its_map(tmp_path):
    with host.temporary_file(tmp_path) as file:
        host.grow_sparsely(file.fileno(), 1 << 36)
        disk.write(file.fileno(), b"far", 1 << 35)
        view = FileMap(file.fileno(), 1 << 35, (1 << 35) + 4).view(1 << 35, (4,), "u1")
        with pytest.raises(PermissionError):
            next(tmp_path.iterdir()).open("rb")

    assert view.tobytes() == b"far\0"
    del view
    assert list(tmp_path.iterdir()) == []


def test_files_with_the_same_number_do_not_share_maps(tmp_path, monkeypatch):
    """FAT numbers a file by its place in the folder, so each draft can get the number that the last one had."""
    real = groups.shared_map
    monkeypatch.setattr(host, "HAS_LASTING_INODES", False)
    monkeypatch.setattr(groups, "shared_map", lambda file, _, *span: real(file, tmp_path.stat(), *span))
    indexes = [kdstore.build(tmp_path / f"{x}.h5", [[x, 0.0]]) for x in (1, 2)]

    assert [index.get(0).points.tolist() for index in indexes] == [[1, 0], [2, 0]]


def test_wildcards_stand_for_files_in_order_and_for_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in (2, 1):
        Path(f"tile[a]{number}.csv").write_text(f"x,y,n\n{number},0,{number}\n")
    run = CliRunner().invoke

    assert run(main, ["build", "i.h5", "tile[a]?.csv", "--coords", "x,y"]).exit_code == 0
    assert stored("i.h5") == {0: (1, 0, 1), 1: (2, 0, 2)}
    assert "none*.csv" in run(main, ["append", "i.h5", "none*.csv"]).stderr
    command = ["nearest", "i.h5", "--from", "tile[a]2.csv", "--carry", "*", "--columns", ""]
    output = subprocess.run([sys.executable, "-m", "kdstore", *command], capture_output=True, check=True).stdout
    assert output.count(b"\n") == 2 and output.splitlines()[0].count(b",") == 5


@only_windows
def test_a_pipe_gets_utf_8_with_plain_line_ends_and_its_bytes_arrive_unchanged(path):
    def run(*arguments, **options):
        command = [sys.executable, "-m", "kdstore", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, check=True, **options).stdout

    table = "x,y,名前\n1,2,né 日本\n".encode()
    run("build", path, "-", input=gzip.compress(table, mtime=0x0A0D1A))  # which text mode would cut short

    assert run("export", path) == 'id,x,y,名前\n0,1,2,"né 日本"\n'.encode()
    assert "名前".encode() in (said := run("info", path)) and b"\r" not in said


@only_windows
def test_a_missing_file_on_a_drive_is_not_taken_for_a_dataset():
    with pytest.raises(kdstore.MissingFileError, match="C:/nowhere/towns.csv"):
        kdstore.build(None, "C:/nowhere/towns.csv")


def test_both_systems_offer_the_same_names():
    def names(module):
        body = ast.parse(Path(host.__file__).with_name(module).read_text("utf-8")).body
        targets = [part for node in body if isinstance(node, ast.Assign | ast.AnnAssign) for part in ast.walk(node)]
        found = {node.id for node in targets if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        found |= {node.name for node in body if isinstance(node, ast.FunctionDef)}
        return {name for name in found if not name.startswith("_")}

    assert names("posix.py") == names("windows.py")


def test_every_skipped_pattern_names_a_test():
    tests = [
        (file.stem, name)
        for file in Path(__file__).parent.rglob("test_*.py")
        for name in re.findall(r"(?m)^def (test_\w+)", file.read_text("utf-8"))
    ]
    for pattern in itertools.chain(*posix_only.REASONS.values()):
        assert any(posix_only.matches(pattern.partition("[")[0], *test) for test in tests), pattern
