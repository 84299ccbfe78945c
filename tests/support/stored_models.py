"""Model folders with a tokenizer, and commands run in this process."""

from functools import cache
from types import SimpleNamespace

import torch
from models import PLAIN, lively_model
from typer.testing import CliRunner

from ncp.data.tokenize.tokenizer_training import train_tokenizer
from ncp.launch.cli import app
from ncp.model.storage.export import write_folder

TEXT = "The quick brown fox jumps over the lazy dog. Señor Müller paid 12 € for 3 apples, and then he went home.\n"
VOCAB = 290
OLMO3 = {**PLAIN, "qk_norm": "full"}


@cache
def small_tokenizer():
    return train_tokenizer([TEXT] * 4, VOCAB)


def write_model(folder, model, context=64, with_tokenizer=False):
    state = model.state_dict()
    weights = SimpleNamespace(rows=lambda name, _, start, stop: state[name][start:stop])
    folder.mkdir(parents=True)
    tokenizer = small_tokenizer() if with_tokenizer else None
    write_folder(
        folder, model.config, weights, context, tokenizer.token_ids() if tokenizer else {}, tokenizer=tokenizer
    )
    return folder


def text_model(folder, context=64, **changes):
    return write_model(folder, lively_model(vocab_size=VOCAB, **changes), context, with_tokenizer=True)


def command(*arguments):
    result = CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def family_model(folder, family, **options):
    """A small model of one of transformers' own types, as it saves one, with no parameter left at 0 or 1."""
    import transformers

    sizes = {"vocab_size": 67, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes | heads | ids | options)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model
