import json
import random
from collections import Counter

import pytest
import torch
from models import VARIANTS, lively_model, random_tokens
from stored_models import TEXT, command, small_tokenizer, text_model, write_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ncp.data.tokenize import tokenizer
from ncp.data.tokenize.tokenizer_files import refuse_other_tokenizer
from ncp.data.tokenize.tokenizer_training import train_tokenizer
from ncp.errors import InputError
from ncp.model import Sampling, TextModel, generate
from ncp.model.inference.generation import stream

PROMPTS = [random_tokens(1, length, seed=length)[0].tolist() for length in (3, 1, 10, 4, 9)]


@torch.no_grad()
def uncached(model, prompt, count):
    row = list(prompt)
    for _ in range(count):
        row.append(int(model(torch.tensor([row])).logits[0, -1].argmax()))
    return row[len(prompt) :]


@pytest.mark.parametrize("variant", ["default", "chunks_of_3", "plain"])
def test_a_batch_of_unequal_prompts_gives_what_each_gives_alone_and_uncached(variant):
    model = lively_model(torch.float64, **VARIANTS[variant])
    alone = [uncached(model, prompt, 12) for prompt in PROMPTS]
    assert generate(model, PROMPTS, 12) == alone
    eos = alone[0][4]
    assert generate(model, PROMPTS, 12, eos_id=eos) == [row[: [*row, eos].index(eos)] for row in alone]
    stopped = generate(model, PROMPTS, 12, stop=lambda row, new: len(new) == 2 * row + 1)
    assert stopped == [tokens[: 2 * row + 1] for row, tokens in enumerate(alone)]


def test_the_concept_stack_runs_once_a_chunk_in_a_batch_too():
    model, calls = lively_model(), []
    model.concepts.stack.register_forward_pre_hook(lambda *_: calls.append(1))
    generate(model, PROMPTS, 40)
    assert len(calls) <= 1 + (40 + 3) // 4 + 1


def test_tokens_come_as_they_are_drawn_and_gradients_stay_on_between():
    model, calls = lively_model(), []
    model.embed.register_forward_pre_hook(lambda *_: calls.append(1))
    tokens = stream(model, PROMPTS[:1], 1000)
    next(tokens), next(tokens)
    assert len(calls) == 2 and torch.is_grad_enabled()


@pytest.mark.parametrize("seed", range(6))
def test_top_p_keeps_the_fewest_likeliest_tokens_that_reach_it(seed):
    chance = random.Random(seed)
    temperature, top_p = chance.uniform(0.3, 2), chance.uniform(0.05, 1)
    logits = torch.tensor([chance.gauss(0, 2) for _ in range(20)], dtype=torch.float64)
    shares, wanted = (logits / temperature).softmax(0), torch.zeros_like(logits)
    for token in shares.argsort(descending=True):
        if wanted.sum() < top_p:
            wanted[token] = shares[token]
    torch.testing.assert_close(Sampling(temperature, top_p).probabilities(logits), wanted / wanted.sum())


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1e-300), Sampling(1, 1e-300)])
def test_the_limits_of_sampling_are_greedy(sampling):
    assert sampling.probabilities(torch.tensor([[[1.0, 30.0, 2.0]]])).tolist() == [[[0, 1, 0]]]


def test_samples_follow_the_distribution_and_the_seed():
    model, sampling = lively_model(), Sampling(0.7, 0.8)
    wanted = sampling.probabilities(model(torch.tensor([[5]])).logits[0, -1])
    seen = Counter(row[0] for row in generate(model, [[5]] * 3000, 1, sampling, seed=0))
    found = torch.tensor([seen[token] / 3000 for token in range(len(wanted))])
    assert (found - wanted).abs().max() < 0.03 and not found[wanted == 0].any()
    first, again, other = (generate(model, PROMPTS, 6, sampling, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("settings", [(-1, 1), (float("nan"), 1), (1, 0), (1, 1.5)])
def test_impossible_sampling_is_refused(settings):
    with pytest.raises(InputError, match="must be"):
        Sampling(*settings)


def test_streamed_text_has_whole_characters_and_keeps_spaces():
    text = TextModel(None, small_tokenizer(), 64)
    pieces = list(text.pieces(text.encode("Señor 猫猫猫"), text.encode(" 日本語 🙂 " + TEXT)))
    assert "".join(pieces) == " 日本語 🙂 " + TEXT and "本" in pieces
    assert "".join(text.pieces([0], text.encode("a猫")[:-1])) == "a\N{REPLACEMENT CHARACTER}"

    words = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert list(TextModel(None, tokenizer.Tokenizer("words", words.to_str()), 64).pieces([0], [1, 0])) == [
        " two",
        " one",
    ]


def test_the_command_prints_what_the_python_call_returns(tmp_path):
    folder, prompts = text_model(tmp_path / "model"), ["The quick [bold]", "", "Señor"]
    loaded = TextModel.load(folder)
    wanted = loaded.generate(prompts, 9)
    assert "".join(loaded.stream(prompts[0], 9)) == wanted[0]
    assert command("generate", folder, "--prompt", prompts[0], "--max-tokens", 9) == f"{prompts[0]}{wanted[0]}\n"
    lines = command("generate", folder, *(f"--prompt={each}" for each in prompts), "--max-tokens", 9, "--json")
    assert [json.loads(line)["text"] for line in lines.splitlines()] == wanted


def test_a_missing_or_larger_tokenizer_is_named(tmp_path):
    bare = write_model(tmp_path / "bare", lively_model())
    with pytest.raises(InputError, match="--tokenizer"):
        TextModel.load(bare)
    with pytest.raises(InputError, match="but the model only 53"):
        TextModel.load(bare, tokenizer=str(text_model(tmp_path / "other")))


def test_tokenizers_must_agree_on_every_ordinary_id(tmp_path):
    ours, spaced, renamed, other = (str(tmp_path / f"{number}.json") for number in range(4))
    small_tokenizer().backend.save(ours, pretty=False)
    small_tokenizer().backend.save(spaced, pretty=True)
    Tokenizer.from_str(small_tokenizer().definition.replace("<|endoftext|>", "<|end|>")).save(renamed)
    train_tokenizer([TEXT[::-1]] * 4, 290).backend.save(other)
    for fine in ours, spaced, renamed, None:
        refuse_other_tokenizer(ours, fine)
    with pytest.raises(InputError, match="is not that of the shards"):
        refuse_other_tokenizer(ours, other)
