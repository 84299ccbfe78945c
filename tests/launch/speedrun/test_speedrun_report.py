import math

import pytest

from ncp.launch.speedrun.design import ARMS
from ncp.launch.speedrun.report import on_rates

RATES = dict(zip(ARMS, (0.012, 0.02, 0.017), strict=True))
#: Beside their best rates, the losses rise by 0.02, 0.04 and 0.01 on average.
SEARCHED = {
    "plain-equal-compute": {0.01: 3.13, 0.02: 3.10, 0.04: 3.11, 0.08: 3.5},
    "plain-routes": {0.02: 3.05, 0.04: 3.00, 0.08: 3.03},
    "ncp": {0.02: 3.11, 0.04: 3.10, 0.08: math.inf},
}


def result(routes, ncp, reach=0.005):
    groups = [{"name": ARMS[0], "final_gap": None, "final_gap_interval": None}]
    for name, gap in zip(ARMS[1:], (routes, ncp), strict=True):
        groups.append({"name": name, "final_gap": gap, "final_gap_interval": [gap - reach, gap + reach]})
    return {"baseline": ARMS[0], "groups": groups}


@pytest.mark.parametrize(
    ("gaps", "doubted"),
    [
        ((0.03, 0.03), ["the plain model with routes"]),
        ((-0.05, -0.015), ["NCP"]),  # by the baseline's rise
        ((0.05, -0.03), []),
        ((0.001, 0.001), []),  # within the noise, so nothing is claimed
    ],
)
def test_a_gap_that_a_learning_rate_could_make_is_named(gaps, doubted):
    said = on_rates(RATES, SEARCHED, result(*gaps))
    assert "0.02 for the plain model with routes, 0.017 for NCP." in said and "up to 0.040 of loss" in said
    assert [each.partition(" may be")[0] for each in said.split("So the gap of ")[1:]] == doubted
    assert "at an end" not in said


def test_a_best_rate_at_an_end_is_named():
    searched = SEARCHED | {"ncp": {0.02: 3.1, 0.04: math.inf, 0.08: math.inf}}
    assert "The best rate of NCP is at an end" in on_rates(RATES, searched, result(0.1, 0.1))
