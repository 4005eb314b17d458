"""Who may use a file, and how a new file comes to allow nobody more than those that it stands for."""

import contextlib
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from kdstore.system import host
from kdstore.system.dacl import Dacl

_ACL = "system.posix_acl_access"
_OWNER_BITS, _READ = 0o700, 0o4
_ACL_VERSION_BYTES, _ENTRY = 4, struct.Struct("<HHI")  # an entry has a tag, three bits, and a user's or a group's id
_OWNER, _USER, _OWN_GROUP, _GROUP, _MASK, _OTHERS = 1, 2, 4, 8, 16, 32  # the tags, in the order that an ACL needs
_NO_ID = 0xFFFFFFFF


class Access(NamedTuple):
    mode: int
    owner: int
    group: int
    attributes: dict[str, bytes]  # the extended ones that are the user's, and the ACL
    dacl: Dacl | None = None  # which alone counts on Windows

    @property
    def acl(self) -> bytes | None:
        return self.attributes.get(_ACL)

    @property
    def anybody(self) -> int:
        """The three bits that every user has, in whatever groups. An ACL may shut anybody out."""
        return 0 if self.acl else self.mode & self.mode >> 3 & 0o7


PRIVATE = Access(0o600, -1, -1, {}, Dacl(()))


def access_of(file: str | int) -> Access | None:
    """Return the access to a path or a descriptor, or None if there is no such file."""
    try:
        status = os.stat(file) if isinstance(file, int) else host.status(None, file)
    except FileNotFoundError:
        return None
    attributes = {}
    with contextlib.suppress(OSError, AttributeError):  # not every system has extended attributes
        for name in os.listxattr(file):
            if name == _ACL or name.startswith("user."):
                with contextlib.suppress(PermissionError):
                    attributes[name] = os.getxattr(file, name)
    return Access(status.st_mode & 0o7777, status.st_uid, status.st_gid, attributes, host.dacl_of(file))


def create(folder: int, name: str, replaced: Access | None, sources: Sequence[Access]) -> int:
    """Open a new file, which lets nobody in too soon, before `pass_on` has settled its access."""
    mode = 0o666
    for limit in filter(None, [replaced, *sources]):
        mode &= limit.mode | 0o600
    return host.create_file(folder, name, mode, *_dacls(replaced, sources))


def _dacls(replaced: Access | None, sources: Sequence[Access]) -> tuple[Dacl | None, list[Dacl]]:
    return replaced.dacl if replaced else None, [source.dacl for source in sources if source.dacl]


def pass_on(descriptor: int, usual_mode: int, replaced: Access | None, sources: Sequence[Access]) -> None:
    """Give a new file the access of the one that it replaces, or else `usual_mode`, less what `sources` deny."""
    if not host.HAS_MODES:
        host.restrict(descriptor, *_dacls(replaced, sources))
        return
    limits = [replaced, *sources] if replaced else sources
    if not limits:
        return
    # Where the group or the ACL of one of those matters, the new file has to have the same.
    model = replaced or next((source for source in sources if not source.anybody & _READ), None)
    if model:
        _imitate(descriptor, model, is_replacement=replaced is not None)
    own, mode = access_of(descriptor), replaced.mode if replaced else usual_mode
    assert own is not None
    if replaced and replaced.acl and not sources and (own.owner, own.group) != (replaced.owner, replaced.group):
        with contextlib.suppress(OSError):
            os.setxattr(descriptor, _ACL, _handed_over(replaced, own.group))
            return
    for limit in limits:
        has_same_classes = limit.group == own.group and _named_entries(limit) == _named_entries(own)
        mode &= ~0o77 | (limit.mode if has_same_classes else limit.anybody << 3 | limit.anybody)
    with contextlib.suppress(OSError):  # FAT, say, has no modes to set
        os.fchmod(descriptor, mode)


def _imitate(descriptor: int, model: Access, is_replacement: bool) -> None:
    """Copy as much as the system allows. Only root may give a file away, or to a group that it isn't in."""
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, _OWNER_BITS)
    with contextlib.suppress(OSError, AttributeError):
        os.removexattr(descriptor, _ACL)  # one that the folder passed on
    with contextlib.suppress(OSError):
        os.fchown(descriptor, -1, model.group)
    for name, value in model.attributes.items():
        is_wanted = os.fstat(descriptor).st_gid == model.group if name == _ACL else is_replacement
        if is_wanted:
            with contextlib.suppress(OSError):
                os.setxattr(descriptor, name, value)
    if is_replacement:
        with contextlib.suppress(OSError):
            os.fchown(descriptor, model.owner, -1)


def _handed_over(old: Access, group: int) -> bytes:
    """Return an ACL for a file with another owner and in `group`. It names the old ones, so they aren't shut out."""
    assert old.acl is not None
    mask, others = old.mode >> 3 & 0o7, old.mode & 0o7
    entries = {(tag, who): bits & mask for tag, bits, who in _ENTRY.iter_unpack(old.acl[_ACL_VERSION_BYTES:])}
    entries[_OWNER, _NO_ID] = entries[_USER, old.owner] = old.mode >> 6 & 0o7
    entries[_OTHERS, _NO_ID] = others
    if group != old.group:
        entries[_GROUP, old.group] = entries.get((_GROUP, old.group), 0) | entries[_OWN_GROUP, _NO_ID]
        # A member of the new group was among the others, or in any of the named groups.
        entries[_OWN_GROUP, _NO_ID] = others
        for bits in [bits for (tag, _), bits in entries.items() if tag == _GROUP]:
            entries[_OWN_GROUP, _NO_ID] &= bits
    entries[_MASK, _NO_ID] = mask | entries[_USER, old.owner]
    packed = (_ENTRY.pack(tag, bits, who) for (tag, who), bits in sorted(entries.items()))
    return old.acl[:_ACL_VERSION_BYTES] + b"".join(packed)


def _named_entries(access: Access) -> bytes:
    """Return an ACL without its version and the three entries that the mode repeats: owner, mask and others."""
    return (access.acl or b"")[12:-16]
