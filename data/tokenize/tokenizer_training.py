"""Trains a byte-level BPE tokenizer, which can encode any text."""

from collections.abc import Iterable

from .tokenizer import Tokenizer

EOS = "<|endoftext|>"
MIN_VOCAB = 257
MAX_VOCAB = 1 << 20
_PIECE = 4096


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    from tokenizers import Tokenizer as Backend
    from tokenizers import decoders, models, pre_tokenizers, trainers

    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=64,
        show_progress=False,
    )
    # Training takes time quadratic in the length of a word, and a text may be all one word.
    pieces = (text[start : start + _PIECE] for text in texts for start in range(0, len(text), _PIECE))
    backend.train_from_iterator(pieces, trainer)
    return Tokenizer("the new tokenizer", backend.to_str(), {"eos_token": EOS})
