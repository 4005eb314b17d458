"""What Windows's access lists allow in common. Wine keeps only modes, so this goes by Windows's documented check."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from kdstore.system.dacl import ALL_RIGHTS, ALLOW, DENY, EVERYONE, SIGNED_IN, Dacl, Rule, narrowed, sid, unpack

ME, TEAM, STAFF = (sid(5, 21, 1, 2, 3, number) for number in (1001, 1002, 1003))
READ, WRITE, INHERIT_ONLY, INHERITED = 1, 2, 0x8, 0x10
STRANGERS = [
    {EVERYONE, SIGNED_IN, *groups} for count in range(3) for groups in itertools.combinations([TEAM, STAFF], count)
]
rules = st.builds(
    Rule,
    st.sampled_from([ME, TEAM, STAFF, SIGNED_IN, EVERYONE]),
    st.sampled_from([READ, WRITE, READ | WRITE]),
    st.sampled_from([ALLOW, ALLOW, DENY]),
    st.sampled_from([0, INHERITED, INHERIT_ONLY]),
)
lists = st.lists(rules, max_size=4).map(lambda some: Dacl(tuple(some)))


def may(names, right, dacl):
    """The first rule that names the user and the right decides."""
    if dacl is None:
        return True
    deciding = (rule for rule in dacl.rules if rule.who in names and rule.rights & right)
    return next((rule.kind == ALLOW for rule in deciding if not rule.flags & INHERIT_ONLY), False)


@settings(max_examples=500)
@given(st.none() | lists, st.lists(lists, max_size=2))
def test_nobody_gains_a_right_and_the_maker_loses_none(start, limits):
    result = narrowed(start, limits, [ME])

    for right in (READ, WRITE):
        for names in (names for names in STRANGERS if may(names, right, result)):
            assert all(may(names, right, dacl) for dacl in [start, *limits])
        assert result is start or may({ME, SIGNED_IN, EVERYONE}, right, result)


def test_a_list_that_allows_no_more_than_its_limits_is_left_to_follow_its_folder():
    usual = Dacl((Rule(STAFF, WRITE, DENY, INHERITED), Rule(TEAM, READ | WRITE, ALLOW, INHERITED)), flags=0)

    for limit in [usual, usual.protected(), Dacl((Rule(SIGNED_IN, ALL_RIGHTS),))]:
        assert narrowed(usual, [limit], [ME]) is usual


def test_a_public_folder_gives_the_rights_of_the_source():
    result = narrowed(Dacl((Rule(EVERYONE, ALL_RIGHTS),)), [Dacl((Rule(TEAM, READ),))], [ME])

    assert set(result.rules) == {Rule(TEAM, READ), Rule(ME, ALL_RIGHTS)}


def test_the_bytes_are_those_of_a_security_descriptor():
    # D:P(A;;FA;;;WD), and then one with no list
    packed = bytes.fromhex(
        "01000490" + "00" * 12 + "14000000 02001c0001000000 00001400ff011f00 010100000000000100000000"
    )
    dacl = Dacl((Rule(EVERYONE, ALL_RIGHTS),))

    assert dacl.pack() == packed and unpack(packed) == dacl
    assert unpack(bytes.fromhex("01000480" + "00" * 16)) is None
