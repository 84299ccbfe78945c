"""SmolLM2-135M, from the Hub, against transformers."""

import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from local_tasks import write_task
from transformers import AutoModelForCausalLM, AutoTokenizer

from ncp.analysis.benchmarks import run_benchmarks
from ncp.model import TextModel, export_model, load_model

pytestmark = pytest.mark.hub
NAME = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ["The kettle is on, and the tea will be ready in", "def fibonacci(n):\n", "Señor Müller paid 12 € for"]


@pytest.fixture(scope="module")
def theirs():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), AutoTokenizer.from_pretrained(NAME)


@torch.no_grad()
def test_logits_and_greedy_text(theirs):
    model, tokenizer = theirs
    tokens = tokenizer(" ".join(PROMPTS * 4), return_tensors="pt").input_ids
    found, expected = load_model(NAME)(tokens).logits, model(tokens).logits
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
    for prompt, text in zip(PROMPTS, TextModel.load(NAME).generate(PROMPTS, 24), strict=True):
        given = tokenizer(prompt, return_tensors="pt")
        assert text == tokenizer.decode(model.generate(**given, max_new_tokens=24)[0, given.input_ids.shape[1] :])


def test_lm_eval_scores(theirs, tmp_path):
    tasks = [write_task(tmp_path, kind) for kind in ("pick", "whole", "write")]
    ours = run_benchmarks(NAME, tasks=tasks, shots=0)["tasks"]
    peer = HFLM(theirs[0], tokenizer=theirs[1], batch_size=1)
    peer.get_model_info = dict
    found = simple_evaluate(peer, tasks=tasks, num_fewshot=0, task_manager=TaskManager(include_defaults=False))
    for name, row in ours.items():
        assert row["score"] == pytest.approx(found["results"][name][f"{row['metric']},none"], rel=1e-5)


def test_it_goes_back_as_it_came(theirs, tmp_path):
    export_model(NAME, tmp_path / "out")
    back = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    torch.testing.assert_close(back.state_dict(), theirs[0].state_dict(), atol=0, rtol=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(PROMPTS).input_ids == theirs[1](PROMPTS).input_ids
