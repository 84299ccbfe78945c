import pytest
from recorded_runs import record

from ncp.analysis.experiments.compare import compare
from ncp.analysis.experiments.records import load_groups
from ncp.analysis.experiments.verdict import verdict


def said(folder, finals, seconds_a_step=1.2):
    """The baseline goes from 4 to 3 in two validations, and NCP from 4 to each of `finals`."""
    runs = []
    for seed, final in enumerate(finals):
        runs.append(record(folder / f"a{seed}", [4, 3], {"run.name": "plain", "model.routes": "none"}, seed))
        runs.append(record(folder / f"b{seed}", [4, final], {"run.name": "ncp"}, seed, seconds_a_step))
    groups = load_groups(runs)
    (paragraph,) = verdict(groups, compare(groups))
    return paragraph


@pytest.mark.parametrize(
    ("finals", "parts"),
    [
        (
            [2.0, 2.01, 1.99],  # each is at 3 half-way between its validations, after 75% of its tokens
            [
                "NCP ends with a loss 1.0000 lower than the plain model, which is beyond the noise of 3 seeds",
                "75% of the tokens (± 0%, beyond the noise) and 90% of the wall time (± 0%, beyond the noise)",
                "A token takes it 1.20 times as long",
            ],
        ),
        ([2.5, 2.99, 2.98], ["lower than the plain model, which is within the noise", "%, within the noise) and"]),
        ([2.9, 3.2, 3.0], ["0.0333 higher", "within the noise", "in only 2 of 3 seeds, so it shows no saving"]),
        ([3.5, 3.51], ["higher than the plain model, which is beyond the noise of 2", "in no seed"]),
        ([2.0], ["With one seed, that cannot be told from noise", "on 75% of the tokens and 90% of the wall time."]),
    ],
)
def test_the_verdict_gives_the_gaps_and_whether_they_are_noise(tmp_path, finals, parts):
    paragraph = said(tmp_path, finals)
    assert [each for each in parts if each not in paragraph] == [], paragraph
