import json
from collections import Counter
from html import escape
from pydoc_data.topics import topics

import pytest
import torch
from runs import run

from ncp.data.shards.corpus import Corpus
from ncp.errors import InputError
from ncp.launch.commands.concepts import concepts
from ncp.launch.commands.report import report
from ncp.launch.commands.tokenize import tokenize
from ncp.launch.recipe import load_recipe
from ncp.model.inference.text import TextModel

TEXT = {"model.vocab_size": None, "data.dtype": None, "data.seq_len": 16, "train.steps": 2}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("concepts")
    (folder / "text.txt").write_text(topics["specialnames"][:20_000].replace(" the ", " <b> "))
    tokenize([str(folder / "text.txt")], out=str(folder / "shards"), train_vocab=300, held_out=0)
    return run(folder / "shards", folder / "run", TEXT)


@pytest.fixture
def shown(capsys):
    def as_json(model, **options):
        capsys.readouterr()
        concepts(str(model), as_json=True, **options)
        return json.loads(capsys.readouterr().out)

    return as_json


def test_each_held_out_span_is_under_its_nearest_code(trained, shown):
    loaded, recipe = TextModel.load(trained), load_recipe(str(trained / "recipe.yaml"))
    windows = torch.from_numpy(Corpus(recipe.data, 0, None).held_out(0, 1).tokens)
    with torch.no_grad():
        parts = loaded.model(windows).concepts.pooled.flatten(0, 1)[:, 10:]
        nearest = torch.cdist(parts, loaded.model.concepts.codebooks[1]).argmin(1).tolist()
    spans = loaded.tokenizer.backend.decode_batch(windows.reshape(-1, 4).tolist(), skip_special_tokens=False)

    result = shown(trained, segment=1, top=99, examples=99)
    found = [(code["code"], each["span"]) for code in result["codes"] for each in code["examples"]]
    assert Counter(found) == Counter(zip(nearest, spans, strict=True)) and result["spans"] == 7 * 4
    assert [code["count"] for code in result["codes"]] == sorted(Counter(nearest).values(), reverse=True)


def test_a_few_examples_reach_from_the_nearest_span_to_the_farthest(trained, shown):
    everyone, two = (shown(trained, top=1, examples=count)["codes"][0]["examples"] for count in (99, 2))
    distances = [each["distance"] for each in everyone]
    assert [each["distance"] for each in two] == [min(distances), max(distances)]


def test_other_text_is_read_up_to_the_limit_and_cannot_steer_the_terminal(trained, shown, tmp_path, capsys):
    (tmp_path / "a.txt").write_text(200 * "\x1b[2J\n")
    result = shown(trained, text=[str(tmp_path)], tokens=40, code=[3, 0])
    assert result["spans"] == 10 and [each["code"] for each in result["codes"]] == [3, 0]
    concepts(str(trained), text=[str(tmp_path)])
    printed = capsys.readouterr().out
    assert r"\x1b" in printed and "\x1b" not in printed


def test_the_report_quotes_text_only_when_asked_and_keeps_it_text(trained, shown):
    example = shown(trained)["codes"][0]["examples"][0]
    quoted = escape(f"{example['before']}«{example['span']}»".replace("\n", r"\n"))
    for spans in False, True:
        report([str(trained)], spans=spans)
        page = (trained / "report.html").read_text(encoding="utf-8")
        assert (quoted in page) == spans and "<b>" not in page


def test_what_cannot_be_shown_is_refused(trained, shown, tmp_path):
    (tmp_path / "short.txt").write_text("a")
    for options, message in (
        ({"segment": 2}, "--segment must be from 0 to 1"),
        ({"code": [7]}, "--code must be from 0 to 6"),
        ({"text": [str(tmp_path / "short.txt")]}, "no span of 4 tokens"),
    ):
        with pytest.raises(InputError, match=message):
            shown(trained, **options)
    changes = TEXT | {"model.encoder_layers": 0, "model.concept_layers": 0}
    with pytest.raises(InputError, match="plain model"):
        shown(run(trained.parent / "shards", tmp_path / "plain", changes))
