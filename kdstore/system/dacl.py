"""Windows's lists of who may use a file, and what several of them allow in common. This makes no system call."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

ALLOW, DENY = 0, 1  # two of the kinds of rule
ALL_RIGHTS = 0x1F01FF
_INHERIT_ONLY, _INHERITED = 0x8, 0x10  # flags of a rule
_PRESENT, _KEEP_AUTOMATIC, _AUTOMATIC, _PROTECTED, _SELF_RELATIVE = 0x4, 0x100, 0x400, 0x1000, 0x8000  # of a list
_DESCRIPTOR = struct.Struct("<BxH12xI")  # revision, flags, and where the list starts
_LIST = struct.Struct("<BxHH2x")  # revision, bytes and rules
_RULE = struct.Struct("<BBHI")  # kind, flags, bytes and rights


def sid(authority: int, *parts: int) -> bytes:
    """Return the user or group that Windows writes as S-1-authority-parts."""
    return bytes([1, len(parts)]) + authority.to_bytes(6, "big") + struct.pack(f"<{len(parts)}I", *parts)


EVERYONE, SIGNED_IN, OWNER = sid(1, 0), sid(5, 11), sid(3, 4)


class Rule(NamedTuple):
    who: bytes
    rights: int
    kind: int = ALLOW
    flags: int = 0


@dataclass(frozen=True)
class Dacl:
    rules: tuple[Rule, ...]
    flags: int = field(default=_PROTECTED, compare=False)  # a protected list takes no rules from its folder

    def protected(self) -> Dacl:
        return Dacl(tuple(rule._replace(flags=rule.flags & ~_INHERITED) for rule in self.rules))

    def pack(self) -> bytes:
        """Return a security descriptor with just this list."""
        body = b"".join(
            _RULE.pack(kind, flags, _RULE.size + len(who), rights) + who for who, rights, kind, flags in self.rules
        )
        flags = _SELF_RELATIVE | _PRESENT | self.flags | (_KEEP_AUTOMATIC if self.flags & _AUTOMATIC else 0)
        head = _DESCRIPTOR.pack(1, flags, _DESCRIPTOR.size) + _LIST.pack(2, _LIST.size + len(body), len(self.rules))
        return head + body


def granting_all(users: Iterable[bytes]) -> Dacl:
    return Dacl(tuple(Rule(who, ALL_RIGHTS) for who in users))


def unpack(descriptor: bytes) -> Dacl | None:
    """Return the list in a security descriptor. Without one, anybody may do anything."""
    _, flags, start = _DESCRIPTOR.unpack_from(descriptor)
    if not (flags & _PRESENT and start):
        return None
    rules, at = [], start + _LIST.size
    for _ in range(_LIST.unpack_from(descriptor, start)[2]):
        kind, own_flags, size, rights = _RULE.unpack_from(descriptor, at)
        rules.append(Rule(descriptor[at + _RULE.size : at + size], rights, kind, own_flags))
        at += size
    return Dacl(tuple(rules), flags & (_AUTOMATIC | _PROTECTED))


def narrowed(start: Dacl | None, limits: Sequence[Dacl], makers: Sequence[bytes]) -> Dacl | None:
    """Return `start` if it allows nobody but `makers` more than `limits` do, and otherwise what they all allow.

    Who is in which group isn't known here, so a right stays only where each list gives it under the same name, or
    gives it to everybody.
    """
    whole = start or granting_all([EVERYONE])
    limiting = [_grants(limit) for limit in limits if limit.protected() != whole.protected()]
    granted = [rule for rule in whole.rules if rule.kind != DENY and rule.who not in makers]
    if not any(rule.rights & ~_rights(others, rule.who) for rule in granted for others in limiting):
        return start
    allowed = _grants(whole)
    for others in limiting:
        allowed = {who: _rights(allowed, who) & _rights(others, who) for who in allowed | others}
    allowed |= dict.fromkeys(makers, ALL_RIGHTS)
    return Dacl(tuple(Rule(who, rights) for who, rights in allowed.items() if rights))


def _grants(dacl: Dacl) -> dict[bytes, int]:
    """Return the rights that are sure. Anybody may be among those to whom a rule denies something."""
    grants: dict[bytes, int] = {}
    denied = 0
    for who, rights, kind, flags in dacl.rules:
        if flags & _INHERIT_ONLY:
            continue
        if kind == ALLOW:
            grants[who] = grants.get(who, 0) | (rights & ~denied)
        else:
            denied |= rights
    return grants


def _rights(grants: dict[bytes, int], who: bytes) -> int:
    return grants.get(who, 0) | grants.get(EVERYONE, 0) | (0 if who == EVERYONE else grants.get(SIGNED_IN, 0))
