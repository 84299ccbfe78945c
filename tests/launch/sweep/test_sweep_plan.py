"""From sweep files to runs. Nothing is trained."""

import re

import pytest

from ncp.analysis.experiments.sweep_index import RUNGS
from ncp.errors import InputError
from ncp.launch.recipe import BUNDLED, bundled_names, load_recipe
from ncp.launch.sweep.ladder import rung_settings
from ncp.launch.sweep.planner import Planner, read_sweep
from ncp.model.cost import flops_per_token, parameter_count

VOCAB = "model.vocab_size=1024"


@pytest.fixture
def plan(tmp_path):
    def runs(text, *overrides, recipe=None):
        (tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Planner(str(tmp_path / "mine.yaml"), [VOCAB, *overrides], recipe).runs()

    return runs


def flops(recipe):
    return flops_per_token(recipe.model, recipe.data.seq_len).total


@pytest.fixture(scope="module")
def ladder():
    return {run.entry.rung: run.recipe for run in Planner("ladder-laptop", [VOCAB, "run.seed=1"], "tiny").runs()}


@pytest.mark.parametrize(
    ("lower", "upper", "changed"),
    [
        ("plain", "plain-routes", {"model.routes"}),
        ("plain", "concepts", {"model.encoder_layers", "model.concept_layers", "model.decoder_layers", "loss.ncp"}),
        ("concepts", "concepts-routes", {"model.routes"}),
        ("concepts-routes", "ncp", {"loss.ncp"}),
        ("concepts", "conceptlm", {"loss.ncp"}),
        ("conceptlm", "ncp", {"model.routes"}),
        ("plain", "plain-mtp", {"model.mtp"}),
        ("ncp", "ncp-mtp", {"model.mtp"}),
        ("plain", "plain-equal-compute", {"model.ffn_width"}),
        ("plain", "plain-equal-parameters", {"model.decoder_layers", "model.ffn_width"}),
        ("plain", "olmo3-adamw", {"optim.name", "model.init_std", "model.qk_norm"}),
    ],
)
def test_neighbouring_rungs_differ_in_one_thing(ladder, lower, upper, changed):
    first, second = ladder[lower].settings(), ladder[upper].settings()
    assert {key for key in first if first[key] != second[key]} == changed | {"run.name", "run.dir"}


def test_the_ncp_rung_is_the_recipe_and_the_equal_rungs_cost_the_same(ladder):
    recipe = load_recipe("tiny", [VOCAB])
    assert list(ladder) == list(RUNGS) and (ladder["ncp"].model, ladder["ncp"].loss) == (recipe.model, recipe.loss)
    assert flops(ladder["plain-equal-compute"]) == pytest.approx(flops(recipe), rel=0.02)
    size = parameter_count(ladder["plain-equal-parameters"].model)
    assert size == pytest.approx(parameter_count(recipe.model), rel=0.02)


@pytest.mark.parametrize(
    ("rung", "layers"), [("plain", 32), ("plain-equal-compute", 34), ("plain-equal-parameters", 40)]
)
def test_the_papers_baselines_follow_from_its_recipe(rung, layers):
    settings = rung_settings(rung, load_recipe("ncp-8.9b"))
    assert settings["model.decoder_layers"] == layers and settings.get("model.ffn_width", 11008) == 11008


def test_runs_are_the_product_seed_by_seed_and_their_arguments_rebuild_them(plan, tmp_path):
    text = "recipes: tiny\nrungs: [plain, ncp]\ngrid: {optim: {lr: [1e-3, 2e-3]}}\nseeds: [5, 7]\n"
    runs = plan(text + "set: {launch.setup: [\"echo 'a, b' ${HOME}\"]}", f"run.dir={tmp_path}/a b")
    found = [(run.recipe.run.seed, run.recipe.model.has_concepts, run.recipe.optim.lr) for run in runs]
    assert found == [(seed, has, rate) for seed in (5, 7) for has in (False, True) for rate in (1e-3, 2e-3)]
    assert runs[-1].recipe.run.dir == f"{tmp_path}/a b/ncp_optim.lr-2e-3_seed7"
    assert runs[-1].recipe.launch.setup == ["echo 'a, b' ${HOME}"]
    assert load_recipe(runs[-1].arguments[0], runs[-1].arguments[1:]) == runs[-1].recipe


def test_tuned_settings_go_to_their_rungs_and_give_way_to_the_command_line(plan):
    text = "recipes: tiny\nrungs: [plain-mtp, ncp]\nset: {optim.lr: 0.1}\nset_for: {plain*: {optim.lr: 0.2}}"
    for runs, rates in (
        (plan(text), [0.2, 0.1]),
        (plan(text, "optim.lr=0.3"), [0.3, 0.3]),
        (plan(text, recipe="ncp-laptop"), [0.1, 0.1]),
    ):
        assert [run.recipe.optim.lr for run in runs] == rates


def test_isoflop_runs_spend_their_budgets(plan):
    variants = "variants: {small: {model.width: 32}, large: {model.width: 64}}"
    runs = plan(f"recipes: tiny\nrungs: [plain, ncp]\n{variants}\nflops: {{1.5e11: [small], 1e12: [small, large]}}")
    assert [(run.entry.budget, run.entry.family) for run in runs[1:3]] == [(1.5e11, "ncp"), (1e12, "plain")]
    for run in runs:
        recipe = run.recipe
        assert recipe.train.steps == pytest.approx(run.entry.budget / flops(recipe) / recipe.tokens_a_step, abs=0.5)
        assert recipe.optim.warmup_steps == pytest.approx(recipe.train.steps / 10, abs=0.5)


@pytest.mark.parametrize("name", bundled_names(BUNDLED / "sweeps"))
def test_bundled_sweeps_derive_from_valid_ncp_recipes(name):
    sweep = read_sweep(BUNDLED / "sweeps" / f"{name}.yaml")
    for settings in [*sweep.variants.values(), *sweep.set_for.values()] or [{}]:
        overrides = [f"{key}={'null' if value is None else value}" for key, value in (sweep.set | settings).items()]
        overrides += ["train.init_from=runs/base"] * name.startswith("graft")
        assert load_recipe(sweep.recipes[0], overrides).model.has_concepts


def test_a_file_saved_on_windows_reads_the_same(plan):
    text = "recipes: tiny\n\nseeds: [1, 2]\n"
    assert plan(text.replace("\n", "\r\n").encode("utf-8-sig")) == plan(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: [1]", "did you mean seeds"),
        ("seeds: [1, 1]", "names a value twice"),
        ("seeds: [one]", "run.seed"),
        ("seeds: []", "one value or a list"),
        ("rungs: [Plain]", "did you mean plain"),
        ("grid: {optim.rate: [1]}", "unknown key optim.rate"),
        ("grid: {optim.lr: [1, -1]}", "optim.lr must be at least 0"),
        ("grid: [optim.lr]", "must hold keys and values"),
        ("grid: {run.seed: [1, 2]}", "under `seeds`"),
        ("rungs: concepts\ngrid: {loss.ncp: [0.1, 1]}", "concepts sets loss.ncp itself"),
        ("rungs: ncp\nset_for: {plain: {optim.lr: 1}}", "matches no rung"),
        ("rungs: ncp\nset: {model: {concept_layers: 0, encoder_layers: 0}}", "derived from an NCP recipe"),
        ("flops: {1e9: [small]}", "not among the variants"),
        ("variants: {a: {}}\nflops: {lots: [a]}", "not a number of FLOPs"),
        ("variants: {a: {}}\nflops: {10: [a]}", "less than one step"),
        ("variants: {a/b: {}, a b: {}}", "share the folder"),
        (f"seeds: {list(range(1001))}", "the limit is 1,000"),
    ],
    ids=lambda value: value[:40],
)
def test_faults_are_named_before_anything_runs(plan, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        plan(f"recipes: tiny\n{text}")


@pytest.mark.parametrize("name", ["../../out", "..", "/etc"])
def test_no_name_leads_out_of_the_sweeps_folder(plan, tmp_path, name):
    (run,) = plan(f"recipes: tiny\nvariants: {{'{name}': {{}}}}", f"run.dir={tmp_path}")
    assert "/" not in run.entry.folder and run.recipe.run.dir == f"{tmp_path}/{run.entry.folder}"


def test_no_secret_of_an_address_is_in_the_name_of_a_run(tmp_path):
    addresses = [f"https://me:PASSWORD@host/{name}.npy?signature=TOKEN" for name in "ab"]
    (path := tmp_path / "sweep.yaml").write_text(f"recipes: tiny\ngrid: {{data.paths: {addresses}}}")
    runs = Planner(str(path), [f"run.dir={tmp_path}"]).runs()
    assert [each.recipe.data.paths for each in runs] == [[address] for address in addresses]
    names = repr([(each.entry, each.recipe.run) for each in runs])
    assert "PASSWORD" not in names and "TOKEN" not in names


def test_a_sweep_passes_on_line_breaks_and_dotted_names(plan):
    (run,) = plan('recipes: tiny\nset: {launch.setup: ["a\\nb", "it\'s"], data: {sources: {dolma-v1.7: /a}}}')
    assert (run.recipe.launch.setup, run.recipe.data.sources) == (["a\nb", "it's"], {"dolma-v1.7": ["/a"]})
