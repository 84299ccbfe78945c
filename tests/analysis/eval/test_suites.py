import pytest

from ncp.analysis.eval.suites import load_suite
from ncp.errors import InputError


def suite(tmp_path, rows):
    (path := tmp_path / "mine.yaml").write_text("tasks:\n" + "".join(f"  {row}\n" for row in rows))
    return load_suite(str(path))[1]


def test_a_row_or_a_subset_that_is_named_twice_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 3: piqa is given twice"):
        suite(tmp_path, ["piqa: {shots: 0, metric: acc}", "piqa: {shots: 5, metric: acc}"])
    with pytest.raises(InputError, match="names a subset twice"):
        suite(tmp_path, ["piqa: {shots: 0, metric: acc, subsets: [a, a]}"])


def test_names_stay_text_and_settings_keep_their_types(tmp_path):
    first = "1.10: &row {task: xnli, shots: 1e1, metric: acc, subsets: [no, 007], settings: {a: {b: 3, c: false}}}"
    rows = suite(tmp_path, [first, "no: {<<: *row, shots: 0}"])
    assert {name: row.shots for name, row in rows.items()} == {"1.10": 10, "no": 0}
    assert (rows["no"].subsets, rows["no"].settings) == (["no", "007"], {"a": {"b": 3, "c": False}})
