"""Small tokenizers of each common family, with their special tokens declared in each common way."""

import json
import random

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

_TEXT = "the lid is red and cup blue kettle on Señor naïve мир чай 日本語 茶 شاي चाय x_1 (a) 42"
WORDS = _TEXT.split()
#: No tokenizer here has seen these.
RARE = ["鰯鯖鮪鰹", "🙂", "ß\tq"]
#: `</s>` and `<|endoftext|>` are there to mislead whoever goes by names.
SPECIAL = ["<unk>", "<s>", "</s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = "<|im_end|>"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
FAMILIES = ["byte-level", "sentencepiece", "metaspace", "unigram"]
DECLARATIONS = ["config", "token object", "special tokens map", "model config", "not added", "added as ordinary"]


def documents(seed, count, extra=()):
    chance = random.Random(seed)
    return [
        "".join(chance.choice([*WORDS, *extra]) + chance.choice([" ", " ", " ", "\n", ": ", "  "]) for _ in range(8))
        + "."
        for _ in range(count)
    ]


def _trained(model, trainer, splitter):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator(documents(0, 200), trainer)
    return json.loads(tokenizer.to_str())["model"]


def _byte_level():
    splitter, alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    learnt = _trained(models.BPE(), trainer, splitter)
    tokenizer = Tokenizer(models.BPE(learnt["vocab"], list(map(tuple, learnt["merges"]))))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    return tokenizer


def _with_prefix_space(family):
    """As Llama 2's in its older and its newer form, and as T5's with byte fallback."""
    if family == "unigram":
        trainer = trainers.UnigramTrainer(vocab_size=110, show_progress=False)
        learnt = _trained(models.Unigram(), trainer, pre_tokenizers.Metaspace())
        pieces = [(each, 0.0) for each in SPECIAL + BYTES] + sorted(map(tuple, learnt["vocab"]))
        tokenizer = Tokenizer(models.Unigram(pieces, unk_id=0, byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    else:
        trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=SPECIAL + BYTES, show_progress=False)
        learnt = _trained(models.BPE(), trainer, pre_tokenizers.Metaspace())
        merges = list(map(tuple, learnt["merges"]))
        tokenizer = Tokenizer(models.BPE(learnt["vocab"], merges, unk_token="<unk>", byte_fallback=True))
        if family == "sentencepiece":
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    return tokenizer


def write_tokenizer(folder, family, declaration="config", **config):
    """Returns the library's own tokenizer. EOS is always `<|im_end|>`, which has id 5."""
    tokenizer = _byte_level() if family == "byte-level" else _with_prefix_space(family)
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in SPECIAL[:-1]])
    if declaration != "not added":
        tokenizer.add_tokens([AddedToken(EOS, normalized=False, special=declaration != "added as ordinary")])
    stated = {
        "token object": ("tokenizer_config", {"eos_token": {"__type": "AddedToken", "content": EOS}}),
        "special tokens map": ("special_tokens_map", {"eos_token": {"content": EOS}}),
        "model config": ("config", {"eos_token_id": 5}),
    }
    name, content = stated.get(declaration, ("tokenizer_config", {"eos_token": EOS}))
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / f"{name}.json").write_text(json.dumps(content | config))
    return tokenizer


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"text": row} if isinstance(row, str) else row) + "\n" for row in rows))
    return path
