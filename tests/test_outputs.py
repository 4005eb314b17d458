"""Every output file appears whole, leaves nothing behind, and gives nobody more access than its index did."""

import os
import signal
import struct
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from storage_checks import beside, finish, labelled, start

import kdstore
from kdstore.cli import main

ACL = "system.posix_acl_access"
OWNER, USER, GROUP, MASK, OTHERS = 0x01, 0x02, 0x04, 0x10, 0x20  # the tags of an ACL's entries
COMMANDS = {
    "out.csv": "export index.h5",
    "out.csv.gz": "nearest index.h5 --point 0,0",
    "out.parquet": "pairs index.h5 --radius 1",
    "out.npz": "within index.h5 --point 0,0 --radius 5",
    "out.png": "plot index.h5",
}
OUTPUTS = [*COMMANDS, "out.h5"]
BEFORE_PUBLISHING = """
    import signal, kdstore.cli
    def before_publishing(act):
        pending = [act]
        sys.addaudithook(lambda event, _: event in ("os.link", "os.rename") and pending and pending.pop()())
"""
SIGNAL_BEFORE_PUBLISHING = f"""{BEFORE_PUBLISHING}
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if sys.argv[3] == "False":
        vars(os).pop("O_TMPFILE", None)
    before_publishing(lambda: signal.raise_signal(int(sys.argv[2])))
    kdstore.cli.main(sys.argv[4:])
"""


@pytest.fixture(autouse=True)
def index(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    umask = os.umask(0o022)
    yield kdstore.build(path, labelled(range(300)))
    os.umask(umask)


@pytest.fixture(params=[True, False], ids=["nameless", "draft"])
def has_nameless_files(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY, raising=False)  # as a kernel without it takes the flag
    elif not hasattr(os, "O_TMPFILE"):
        pytest.skip("needs O_TMPFILE")
    return request.param


@pytest.fixture
def shared_folder():
    """A folder that every user can reach, as pytest's own are not."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def arguments(name):
    return [*COMMANDS[name].split(), "-o", name, "-q"]


def write(name):
    if name == "out.h5":
        kdstore.open("index.h5").save(name, overwrite=True)
    else:
        result = CliRunner().invoke(main, arguments(name))
        assert result.exit_code == 0, result.output


def mode(name):
    return os.stat(name).st_mode & 0o777


def set_acl(name, *, user, group, others, attribute=ACL):
    """Give a file an ACL that names one more user, and return it."""
    entries = [(OWNER, 6, -1), (USER, user, 54321), (GROUP, group, -1), (MASK, user | group, -1), (OTHERS, others, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(name, attribute, acl)
    except AttributeError, OSError:
        pytest.skip("needs POSIX ACLs")
    return acl


@pytest.mark.parametrize("name", ["out.png", "out.csv", "out.parquet", "out.npz"])
def test_a_full_disk_leaves_the_old_output(path, name):
    write(name)
    before = path.with_name(name).read_bytes()
    script = """
        import resource, kdstore.cli
        sys.stderr = sys.stdout
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
        kdstore.cli.main(sys.argv[2:])
    """
    said = finish(start(script, path, *arguments(name)), status=1)

    assert path.with_name(name).read_bytes() == before and beside(path) == [name]
    assert said == f"kdstore: error: could not write {name}: File too large\n"


@pytest.mark.parametrize("name", ["out.csv", "out.png"])
def test_a_hangup_leaves_only_the_old_output(path, name, has_nameless_files):
    write(name)  # so that no kernel is left to compile and store
    path.with_name(name).write_text("old")
    finish(start(SIGNAL_BEFORE_PUBLISHING, path, int(signal.SIGHUP), has_nameless_files, *arguments(name)), status=129)

    assert beside(path) == [name] and path.with_name(name).read_text() == "old"


def test_a_kill_leaves_nothing_or_a_private_draft_that_the_next_run_removes(path, has_nameless_files):
    write("out.csv")
    path.with_name("out.csv").unlink()
    path.chmod(0o600)
    for _ in range(2):
        process = start(SIGNAL_BEFORE_PUBLISHING, path, int(signal.SIGKILL), has_nameless_files, *arguments("out.csv"))
        finish(process, status=-signal.SIGKILL)
    assert [mode(name) for name in beside(path)] == ([] if has_nameless_files else [0o600])

    write("out.csv")
    assert beside(path) == ["out.csv"]


def test_a_run_leaves_alone_the_draft_of_one_that_is_still_writing(path):
    script = f"""{BEFORE_PUBLISHING}
    vars(os).pop("O_TMPFILE", None)
    before_publishing(lambda: (print("written"), sys.stdin.read()))
    kdstore.cli.main(sys.argv[2:])
    """
    write("out.csv")
    slow = start(script, path, *arguments("out.csv"), "--where", "number == 7")
    assert slow.stdout.readline() == "written\n"
    write("out.csv")
    finish(slow)

    assert beside(path) == ["out.csv"] and len(path.with_name("out.csv").read_text().splitlines()) == 2


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("replaces", [False, True])
def test_the_output_of_a_private_index_is_private(path, name, replaces, has_nameless_files):
    if replaces:
        write(name)
        assert mode(name) == 0o644
    path.chmod(0o600)
    write(name)

    assert mode(name) == 0o600


@pytest.mark.parametrize("name", ["out.csv", "out.png", "out.h5"])
def test_a_private_output_stays_private_when_it_is_replaced(path, name):
    path.with_name(name).touch(mode=0o600)
    write(name)

    assert mode(name) == 0o600


def test_pairs_of_two_indexes_are_as_private_as_either(index):
    index.save("other.h5")
    os.chmod("other.h5", 0o600)
    CliRunner().invoke(main, ["pairs", "index.h5", "other.h5", "--radius", "1", "-o", "out.csv"])

    assert mode("out.csv") == 0o600


@pytest.mark.parametrize("name", ["out.csv", "out.png", "out.h5"])
@pytest.mark.parametrize("grants", [{"user": 4, "group": 0, "others": 0}, {"user": 0, "group": 4, "others": 4}])
def test_an_output_keeps_out_whoever_the_acl_of_its_index_does(path, name, grants, has_nameless_files):
    acl = set_acl(path, **grants)
    write(name)

    assert mode(name) == mode(path) and os.getxattr(name, ACL) == acl


def test_a_folders_default_acl_opens_no_output_to_more_users(path):
    path.chmod(0o640)
    set_acl(path.parent, user=4, group=4, others=0, attribute="system.posix_acl_default")
    write("out.csv")

    assert mode("out.csv") == 0o640 and ACL not in os.listxattr("out.csv")


def test_a_rebalance_keeps_the_acl(index, path, has_nameless_files):
    acl, inode = set_acl(path, user=6, group=0, others=0), path.stat().st_ino
    index.delete([0])
    index.rebalance()

    assert path.stat().st_ino != inode and os.getxattr(path, ACL) == acl


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs root, to act as several users")
def test_a_rebalance_by_a_user_whom_the_acl_names_changes_nobodys_access(shared_folder):
    path = shared_folder / "index.h5"
    kdstore.build(path, labelled(range(300)))
    set_acl(path, user=6, group=4, others=0)
    os.chown(path, 54320, 54320)
    script = """
        kdstore.build(path + ".warm", labelled(range(300))).rebalance()  # other users may not reach Python's modules
        os.setgroups([])

        def act_as(user, group):
            os.seteuid(0), os.setegid(group), os.seteuid(user)

        def everybodys_access():
            for user, group in [(54320, 1), (54321, 54321), (54322, 54320), (54322, 54321), (54322, 1)]:
                act_as(user, group)
                yield sum(bit for bit in (os.R_OK, os.W_OK) if os.access(path, bit, effective_ids=True))

        for user in (54321, 54320):
            act_as(user, user)
            kdstore.open(path, "r+").rebalance()
            print(os.stat(path).st_uid, *everybodys_access())
    """
    assert finish(start(script, path)).splitlines() == ["54321 6 6 4 0 0", "54320 6 6 4 0 0"]
