import re

import numpy as np
import pytest
from data_shards import counting, take

from ncp.data.shards.corpus import Corpus
from ncp.errors import InputError
from ncp.launch.commands.data import data
from ncp.launch.recipe import load_recipe


@pytest.fixture
def overrides(tmp_path):
    web, code = counting(tmp_path / "web.npy", 1000, 90), counting(tmp_path / "code.npy", 3000, 10)
    return [
        f"data.sources={{web: [{web}], code: [{code}]}}",
        "data.weights={web: 3, code: 1}",
        "data.seq_len=8",
        "data.held_out.windows=0",
        "model.vocab_size=4096",
        "train.steps=40",
        "train.batch_size=4",
    ]


def test_it_gives_each_sources_tokens_and_epochs(overrides, capsys):
    data("tiny", overrides)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["code", "1", "80", "320", "25.0%", "4"] in rows
    assert ["all", "2", "800", "1,280", "100.0%", "1.6"] in rows


def test_it_shows_the_batch_that_training_reads_at_a_step_and_where_it_lies(overrides, capsys):
    recipe = load_recipe("tiny", overrides)
    trained = take(Corpus(recipe.data, recipe.run.seed, 4096), 17, 4)[-1].tokens.tolist()
    data("tiny", overrides, step=17)
    rows = re.findall(r"source \w+  (\S+)  token (\d+) .*\n(.*)", capsys.readouterr().out)
    assert [list(map(int, ids.split())) for _, _, ids in rows] == trained
    assert [np.fromfile(path, "uint16")[int(start) :][:8].tolist() for path, start, _ in rows] == trained


def test_text_is_decoded_and_cannot_steer_the_terminal(tmp_path, run_tokenize, capsys):
    (tmp_path / "a.txt").write_text(100 * "[red]naïve\x1b[2J ")
    data("tiny", [f"data.paths={run_tokenize(tmp_path / 'a.txt')}"], step=1, row=[2])
    printed = capsys.readouterr().out
    assert printed.startswith("row 2 ") and r"[red]naïve\x1b[2J" in printed and "\x1b" not in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 41}, "has 40 steps"),
        ({"step": 1, "row": [4]}, "last row is 3"),
        ({"row": [0]}, "needs --step"),
    ],
)
def test_places_outside_the_run_are_refused(overrides, options, message):
    with pytest.raises(InputError, match=message):
        data("tiny", overrides, **options)


@pytest.mark.parametrize("step", [None, 1])
def test_escape_codes_in_names_do_not_reach_the_terminal(overrides, tmp_path, capsys, step):
    path = counting(tmp_path / "a\x1b[2J.npy", 1000, 90)
    data("tiny", [f"data.sources.web\x1b[31m={path}", *overrides[2:]], step=step)
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and r"web\x1b[31m" in printed
