import json
import shutil

import numpy as np
import pytest
from recorded_runs import record, record_grid
from runs import rows, run
from scipy import stats
from tokenizers import Tokenizer, models

from ncp.analysis.experiments import records
from ncp.analysis.experiments.compare import gap_over_seeds
from ncp.errors import InputError
from ncp.launch.commands.compare import compare

BASE = [5.0, 4.0, 3.5, 3.0]
OTHER = {"optim.lr": 0.5}
SHARES = ("token_fraction", "flop_fraction", "time_fraction")


@pytest.fixture
def compared(capsys):
    def as_json(*paths, baseline=None):
        capsys.readouterr()
        compare(list(map(str, paths)), baseline, as_json=True)
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return as_json


def shares(result):
    return [result[key] for key in SHARES]


def test_shares_are_where_the_curve_crosses_the_baselines_final_loss(tmp_path, compared):
    base = record(tmp_path / "base", BASE)
    fast = record(tmp_path / "fast", [4.5, 3.2, 2.8, 2.7], OTHER, seconds_a_step=2, flops_per_token=9e3)
    result = compared(base, fast)
    for kind in "runs", "groups":
        assert shares(result[kind][0]) == [1, 1, 1]
        assert shares(result[kind][1]) == pytest.approx([0.625, 0.625 * 1.5, 0.625 * 2])  # step 25 of 40
        assert result[kind][1]["final_gap"] == pytest.approx(-0.3)


def test_a_run_that_never_gets_there_has_null_shares_whatever_its_other_losses(tmp_path, compared, capsys):
    base = record(tmp_path / "base", BASE)
    slow = record(tmp_path / "slow", [5.0, 4.0, 3.5, 3.1], OTHER, extra={"loss/ntp": 0.1, "loss/total": 0.1})
    assert shares(compared(base, slow)["runs"][1]) == [None] * 3
    compare([str(base), str(slow)])
    assert capsys.readouterr().out.count("never") == 3


def test_other_batch_sizes_and_steps_counted_as_done_are_priced_in_tokens(tmp_path, compared):
    base = record(tmp_path / "base", BASE)
    changes = {"train.batch_size": 2, "train.start_step": 100, "train.steps": 140}
    result = compared(base, record(tmp_path / "other", BASE, changes))
    assert shares(result["runs"][1]) == [0.5, 0.5, 1]


def test_reaching_it_before_any_validation_is_called_an_upper_bound(tmp_path, compared):
    result = compared(record(tmp_path / "base", BASE), record(tmp_path / "other", [2.0, 1.0], OTHER))
    assert result["runs"][1]["token_fraction"] == 0.25 and "upper bounds" in result["notes"][0]


def test_seeds_are_grouped_and_paired(tmp_path, compared):
    base, other = [3.0, 3.2, 2.9], [2.9, 3.15, 2.95]
    paths = [record(tmp_path / f"a{seed}", [4, loss], seed=seed) for seed, loss in enumerate(base)]
    paths += [record(tmp_path / f"b{seed}", [4, other[seed]], OTHER, seed=seed) for seed in (2, 0, 1)]
    _, group = compared(*paths)["groups"]
    assert group["final_gap"] == pytest.approx(np.mean(other) - np.mean(base))
    assert group["final_gap_std"] == pytest.approx(np.std(np.subtract(other, base), ddof=1))
    assert group["final_gap_interval"] == pytest.approx(list(stats.ttest_rel(other, base).confidence_interval()))
    assert group["reached"] == 2 and shares(group) == [None] * 3


def test_unpaired_seeds_get_welchs_interval():
    base, other = [3.0, 3.2, 2.9], [2.7, 2.75, 2.95, 2.8]
    found = gap_over_seeds(dict(enumerate(other, 10)), dict(enumerate(base)))
    expected = stats.ttest_ind(other, base, equal_var=False).confidence_interval()
    assert found["final_gap_interval"] == pytest.approx(list(expected))


def test_two_seeds_of_one_recipe_are_compared_with_each_other(tmp_path, compared):
    result = compared(record(tmp_path / "a", BASE), record(tmp_path / "b", [5, 4, 3, 2.9], seed=1))
    assert result["groups"][1]["final_gap"] == pytest.approx(-0.1) and result["runs"][1]["token_fraction"] == 0.75


def test_unfinished_and_diverged_runs_have_no_final_loss_and_are_named(tmp_path, compared):
    base = record(tmp_path / "base", BASE)
    early = record(tmp_path / "early", [4.0, 2.0], OTHER, validations=4)
    lost = record(tmp_path / "lost", [4.0, None, None, None], {"optim.lr": 9.0})
    result = compared(base, early, lost)
    assert [each["final_gap"] for each in result["groups"]] == [0, None, None]
    assert [each["token_fraction"] for each in result["runs"]] == [1, 0.375, None]
    assert "unfinished: early" in result["notes"][0] and "diverged: lost" in result["notes"][1]
    with pytest.raises(InputError, match="no finite held-out loss"):
        compared(lost, base)


def test_every_difference_is_listed_but_no_secret(tmp_path, compared):
    changes = OTHER | {
        "log.every": 3,
        "launch.partition": "big",
        "launch.setup": ["export KEY=hunter2"],
        "data.paths": ["https://me:hunter2@example.invalid/a.npy?signature=hunter2"],
    }
    result = compared(record(tmp_path / "base", BASE), record(tmp_path / "other", BASE, changes))
    found = result["groups"][1]["differences"]
    assert found.keys() == changes.keys() and "hunter2" not in json.dumps(result)
    assert found["optim.lr"] == {"baseline": 3e-4, "values": [0.5]} and found["launch.partition"]["values"] == ["big"]
    assert found["data.paths"]["values"] == [["https://example.invalid/a.npy"]]


def test_other_held_out_windows_are_refused(tmp_path, compared):
    with pytest.raises(InputError, match="different held-out windows"):
        compared(record(tmp_path / "a", BASE), record(tmp_path / "b", BASE, held_out="b"))


def test_tokenizers_are_judged_by_what_their_ids_mean(tmp_path, compared):
    def with_tokenizer(name, words, pretty):
        file = str(tmp_path / f"{name}.json")
        Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "a")).save(file, pretty)
        return record(tmp_path / name, BASE, {"data.tokenizer": file})

    base = with_tokenizer("base", "abc", True)
    assert compared(base, with_tokenizer("same", "abc", False))["runs"][1]["final_gap"] == 0
    with pytest.raises(InputError, match="different tokenizers"):
        compared(base, with_tokenizer("other", "acb", True))


def test_the_baseline_can_be_named_and_runs_of_one_name_stay_apart(tmp_path, compared):
    first, second = record(tmp_path / "x/run", BASE), record(tmp_path / "y/run", [5, 2], OTHER)
    assert compared(first, second, baseline="y/run")["groups"][0]["final_gap"] == 1
    with pytest.raises(InputError, match="did you mean"):
        compared(first, second, baseline="z/run")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("recipe.yaml", "a: [", "cannot read"),
        ("recipe.yaml", "", "not a recipe"),
        ("metrics.jsonl", "{\n", "not JSON"),
        ("sweep.json", "[]", "not the index of a sweep"),
        ("sweep.json", '{"version": 99, "runs": []}', "newer than this release"),
    ],
)
def test_damaged_files_are_named(tmp_path, compared, file, content, message):
    base, other = record(tmp_path / "a", BASE), record(tmp_path / "b", BASE)
    (other / file).write_text(content)
    with pytest.raises(InputError, match=message):
        compared(base, other)


def test_what_is_not_two_runs_is_refused(tmp_path, compared):
    base = record(tmp_path / "a", BASE)
    for others, message in ([], "at least one more"), ([tmp_path / "b"], "no run or sweep"), ([tmp_path], "neither"):
        with pytest.raises(InputError, match=message):
            compared(base, *others)


def bowl(family, budget, size):
    budget *= 2 if family == "ncp" else 1
    return 2 + 10 * budget**-0.1 + 0.05 * np.log(size / budget**0.5) ** 2


def test_an_isoflop_sweep_gets_its_multiplier(tmp_path, compared):
    result = compared(record_grid(tmp_path, bowl, [1e8, 4e8, 1.6e9], [4000, 20000, 200000]))
    plain, ncp = result["isoflop"]
    assert [each["parameters"] for each in plain["optima"]] == pytest.approx([1e4, 2e4, 4e4])
    assert ncp["compute_multiplier"] == pytest.approx(2, rel=1e-4) and ncp["size_exponent"] == pytest.approx(0.5)
    assert not ncp["rests_on_edge"] and not result["notes"] and list(ncp["differences"]) == ["model.routes"]


def test_an_optimum_at_the_edge_is_told(tmp_path, capsys):
    compare([str(record_grid(tmp_path, bowl, [1e8, 1.6e9], [4000, 12000, 30000]))])
    printed = capsys.readouterr().out
    assert "At 1.6e+09 FLOPs the optimum of plain lies at the grid's edge: add sizes beyond the largest" in printed
    assert "At 1e+08" not in printed


def test_real_runs_compare_and_their_time_is_summed_over_restarts(tmp_path, shards, compared):
    base = run(shards, tmp_path / "base")
    run(shards, tmp_path / "restarted", {"train.stop_at": 5})
    restarted = run(shards, tmp_path / "restarted")
    found = compared(base, restarted)["runs"][1]
    assert (found["final_gap"], found["token_fraction"], found["flop_fraction"]) == (0, 1, 1)
    seconds = [sum(5 * 18 / row["tokens_per_s"] for row in rows(each)) for each in (base, restarted)]
    assert found["time_fraction"] == pytest.approx(seconds[1] / seconds[0])

    with pytest.raises(InputError, match="different held-out windows"):
        compared(base, run(shards, tmp_path / "fewer", {"data.held_out.windows": 6, "train.stop_at": 1}))


def test_a_checkpoint_that_is_pruned_meanwhile_gives_way_to_the_next(tmp_path, shards, compared, monkeypatch):
    base = run(shards, tmp_path / "base", {"checkpoint.every": 3})
    newest, opened = base / "checkpoints/step-00000006", records.Checkpoint
    waiting = newest.rename(tmp_path / "waiting")

    def pruning(path):
        if waiting.exists():
            waiting.rename(newest)
            shutil.rmtree(path)
        return opened(path)

    monkeypatch.setattr(records, "Checkpoint", pruning)
    assert compared(base, shutil.copytree(base, tmp_path / "copy"))["runs"][1]["final_gap"] == 0
