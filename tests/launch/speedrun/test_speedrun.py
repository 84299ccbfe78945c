"""The whole command, with a made-up measurement, and its runs trained in this process."""

import json
import sysconfig
from pathlib import Path

import pytest
import yaml
from runs import rows
from stored_models import command
from typer.testing import CliRunner

from ncp.errors import InputError
from ncp.launch.cli import app
from ncp.launch.speedrun import design, machine, plan, stages, text
from ncp.launch.speedrun.design import ARMS, Size, Speed
from ncp.launch.sweep import execution
from ncp.train.loop import train

TEXT = Path(sysconfig.get_path("stdlib"), "json", "*.py")


@pytest.fixture
def trained(monkeypatch, tmp_path):
    """The runs, in the order in which they start. It stops at the first whose name has one of `stops` in it."""
    monkeypatch.chdir(tmp_path)
    size, started = Size(32, 2, 16, 300), type("Started", (list,), {"stops": ()})()
    monkeypatch.setattr(Size, "batch_size", 4)
    monkeypatch.setattr(plan, "SIZES", [size])
    monkeypatch.setattr(plan, "measure", lambda *_: Speed(dict.fromkeys(ARMS, 2.0), 1))
    monkeypatch.setattr(design, "MOST_EPOCHS", 1)
    monkeypatch.setattr(stages, "MOST_SEEDS", 2)
    monkeypatch.setattr(stages, "VALIDATIONS", 4)

    def run_on(runs, workers, admits, watch):
        for run in filter(admits, runs):
            if any(each in run.entry.folder for each in started.stops):
                return [run]
            started.append(run.entry.folder)
            watch([run])
            train(run.recipe)
            watch([])
        return []

    monkeypatch.setattr(execution, "run_on", run_on)
    return started


@pytest.mark.slow
def test_from_text_to_a_verdict_with_a_pause_on_the_way(trained):
    trained.stops = ["ncp_seed1"]
    paused = CliRunner().invoke(app, ["speedrun", "--hours", "0.8", "--data", str(TEXT)], catch_exceptions=False)
    assert paused.exit_code == 1 and "The same command goes on" in paused.stdout
    with pytest.raises(InputError, match="was begun with --data"):
        command("speedrun", "--hours", 0.8)
    trained.stops = []
    said = command("speedrun", f"--data={TEXT}", "--out", "runs/speedrun/", "--hours", ".8")
    assert len(trained) == len(set(trained))

    folder = Path("runs/speedrun")
    rates = json.loads((folder / "speedrun.json").read_text())["rates"]
    for arm in ARMS:
        tried = {rows(each)[-1]["val/ntp"]: each for each in folder.glob(f"rates/{arm}_optim*")}
        best = tried[min(tried)]
        times = rows(folder / f"main/{arm}_seed2")[-1]["step"] / rows(best)[-1]["step"]
        lowered = float(best.name.removesuffix("_seed0").rpartition("-")[2]) / times**0.32
        assert len(tried) >= 3 and times > 3 and 0.67 < rates[arm] / lowered < 1.5  # half-way to a neighbour
        assert max(row["lr"] for row in rows(folder / f"main/{arm}_seed2")) == pytest.approx(rates[arm], rel=0.05)
    assert len({rows(each)[-1]["tokens"] for each in folder.glob("main/*_seed*")}) == 1
    gap = json.loads(command("compare", folder, "--json"))["groups"][2]["final_gap"]
    verdict = f"NCP ends with a loss {abs(gap):.4f} {'lower' if gap < 0 else 'higher'} than the plain model of equal"
    page = (folder / "report.html").read_text()
    assert verdict in said and page.index(verdict) < page.index("<table>") and "Learning rates" in page
    assert {each["state"] for each in json.loads(command("status", folder, "--json"))} == {"finished"}
    command("report", folder)
    assert f"{rates['ncp']:g} for NCP" in page and (folder / "report.html").read_text() == page

    before = list(trained)
    assert verdict in command("speedrun", "--hours", 0.8, "--data", TEXT) and trained == before


def test_a_dry_run_prints_the_plan_and_writes_nothing(trained, shards):
    said = command("speedrun", "--hours", 2, "--price", 1.5, "--dry-run", "--data", shards, "model.vocab_size=67")
    assert "3.00, at 1.5 an hour" in said and " GB" in said and "shards as they are, in a vocabulary of 67" in said
    assert "FineWeb-Edu: up to" in command("speedrun", "--hours", 2, "--dry-run")
    assert not list(Path().iterdir())


def test_without_data_it_tokenizes_as_much_fineweb_edu_as_it_needs(trained, monkeypatch):
    asked = []

    def tokenize(inputs, out, **options):
        asked.append((inputs, options))
        raise KeyboardInterrupt

    monkeypatch.setattr(text, "tokenize", tokenize)
    assert CliRunner().invoke(app, ["speedrun", "--hours", "2"], catch_exceptions=False).exit_code == 1
    ((inputs, options),), steps = asked, json.loads(Path("runs/speedrun/speedrun.json").read_text())["steps"]
    assert (inputs, options["subset"]) == (["hf:HuggingFaceFW/fineweb-edu"], "sample-10BT")
    assert 1 < options["max_tokens"] / (steps * 4 * 16) < 1.5


def test_after_a_failed_download_the_folder_takes_other_data(trained, monkeypatch):
    seen = []

    def status():
        (found,) = json.loads(command("status", "runs/speedrun", "--json"))
        return found

    def measure(*_):
        seen.append(status())
        return Speed(dict.fromkeys(ARMS, 2.0), 1)

    def unreachable(*_, **__):
        seen.append(status())
        raise InputError("no network")

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"no network\n.* with --data") as refusal:
        patch.setattr(plan, "measure", measure)
        patch.setattr(text, "tokenize", unreachable)
        command("speedrun", "--hours", 2)
    assert [(each["kind"], each["state"]) for each in seen] == [("speedrun", "running")] * 2
    assert seen[0]["seconds_left"] is None and 3600 < seen[1]["seconds_left"] < 7200
    assert (status()["state"], status()["error"]) == ("failed", str(refusal.value))

    trained.stops = ["seed0"]
    assert CliRunner().invoke(app, ["speedrun", "--hours", "1", "--data", str(TEXT)]).exit_code == 1
    found = json.loads(command("status", "runs/speedrun", "--json"))
    assert [each["state"] for each in found] == ["paused"] * 10 and found[0]["seconds_left"] < 3600
    with pytest.raises(InputError, match="was begun with --data"):
        command("speedrun", "--hours", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--hours", "0"], "above 0"),
        (["--hours", "nan"], "above 0"),
        (["--hours", "1", "--price", "-1"], "--price"),
        (["--hours", "1", "notes/"], "name the data with --data"),
        (["--hours", "1", "optim.lr=1"], "chooses optim.lr itself"),
        (["--hours", "1", "--data", "nowhere"], "nowhere"),
        (["--hours", "1", "--out", "mine"], "holds other files"),
        (["--hours", "1", "--data", "rows.jsonl"], "no field 'text'.*\n.*\nSuch options are those of `ncp tokenize`"),
        (["--hours", "1", "--data", "blank.txt"], "holds no text"),
        (["--hours", "1", "--data", "mine", "--data", "ids.npy"], "text or shards, not both"),
        (["--hours", "1", "log.evry=5"], "did you mean log.every"),
        (["--hours", "1", "eval.suites=smal"], "smal"),
        (["--hours", "1", "eval.tasks=missing.yaml"], "no task file"),
    ],
)
def test_bad_input_is_refused_before_the_machine_is_measured(trained, monkeypatch, arguments, message):
    monkeypatch.delattr(plan, "measure")
    Path("rows.jsonl").write_text('{"content": "a"}\n')
    Path("blank.txt").write_text("\n")
    Path("ids.npy").write_bytes(bytes(range(64)))
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    with pytest.raises(InputError, match=message):
        command("speedrun", *arguments)
    assert [each.name for each in Path("mine").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("arguments", [["status"], ["speedrun", "--hours", "1", "--out"]])
@pytest.mark.parametrize(("content", "message"), [('{"version": 3}', "newer than"), ('{"version": 1}', "is damaged")])
def test_a_plan_that_cannot_be_read_is_named(tmp_path, arguments, content, message):
    (tmp_path / "speedrun.json").write_text(content)
    with pytest.raises(InputError, match=message):
        command(*arguments, tmp_path)


@pytest.mark.parametrize(
    ("width", "overrides", "expected"), [(32, [], False), (96, [], True), (96, ["train.compile=false"], False)]
)
def test_a_cpu_compiles_all_the_runs_of_a_size_or_none(width, overrides, expected, monkeypatch):
    monkeypatch.setattr(machine, "cpu_can_compile", lambda: True)
    cpu, size = machine.Machine("a CPU", [{"OMP_NUM_THREADS": "1"}], 1e10, False), Size(width, 2, 128, 1024)
    assert machine.compiles_on_cpu(cpu, size, overrides) == expected
    assert yaml.safe_load(machine.recipe_text(cpu, size, expected))["train"]["compile"] == expected


def test_a_plan_of_version_1_goes_on_uncompiled(tmp_path):
    stored = {"version": 1, "hours": 2.0, "data": [], "overrides": [], "machine": "a CPU", "size": [96, 2, 128, 1024]}
    stored |= {"vocab_size": 1024, "speed": {"step_seconds": {"ncp": 0.1}, "fixed_seconds": 3.0}, "seeds": 4}
    (tmp_path / "speedrun.json").write_text(json.dumps(stored | {"steps": 7000, "tokens_to_make": None}))
    assert plan.Plan.read(tmp_path).compiles_on_cpu is False
