import datetime

import pytest

import kdstore


def column_from(tmp_path, cells, **options):
    rows = [["x", "y", "value"], *(["1", "2", f'"{cell}"'] for cell in cells)]
    (tmp_path / "in.csv").write_text("\n".join(map(",".join, rows)), encoding="utf-8")
    return kdstore.build(None, tmp_path / "in.csv", **options).get(range(len(cells)))["value"].tolist()


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-03-01", "2023-12-25 09:05"],
        ["2024/3/1", "2023/12/25 9:05"],
        ["2024.03.01", "2023.12.25 09:05:00"],
        ["1.3.2024", "25.12.2023 09:05"],
        ["1 Mar 2024", "25-DEC-2023 09:05"],
        ["March 1, 2024", "Dec 25 2023 9:05"],
    ],
)
def test_a_date_with_one_meaning_reads_the_same_in_any_spelling(tmp_path, cells):
    expected = [datetime.datetime(2024, 3, 1), datetime.datetime(2023, 12, 25, 9, 5), None]

    assert column_from(tmp_path, [*cells, ""]) == expected


@pytest.mark.parametrize(
    ("cells", "cause"), [(["01/02/2024", "3/4/2024"], "day or month"), (["98,796", "12"], "thousands separators")]
)
def test_cells_with_two_meanings_stay_text_and_say_why(tmp_path, cells, cause):
    with pytest.warns(UserWarning, match=f"'value' is kept as text.*{cause}"):
        assert column_from(tmp_path, cells) == cells


def test_a_type_settles_what_separators_mean(tmp_path):
    cells = ["1,098,796", "-1 200", "12", ""]

    assert column_from(tmp_path, cells, types={"value": "int"}) == [1098796, -1200, 12, None]
    with pytest.raises(kdstore.InputError, match="row 0"):
        column_from(tmp_path, ["1,5"], types={"value": "int"})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cells", [["1.2.3", "31.02.2024"], ["31.02.2024"], ["98,796", "many"], ["007", "12"]])
def test_other_text_stays_text_without_a_word(tmp_path, cells):
    assert column_from(tmp_path, cells) == cells
