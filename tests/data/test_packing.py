import numpy as np
import pytest
from documents import EOS, MASKED, documents_of, write_documents
from runs import small_recipe
from stored_models import small_tokenizer

from ncp.data.dataset import Batch
from ncp.data.packing import pack_windows
from ncp.errors import InputError
from ncp.train.datasets import open_dataset


@pytest.mark.parametrize("seed", range(30))
def test_documents_keep_their_tokens_and_start_on_a_chunk(seed):
    chance = np.random.default_rng(seed)
    chunk, length = int(chance.integers(1, 6)), int(chance.integers(2, 50))
    windows = chance.integers(chance.choice([2, 8, 200]), size=(3, length))
    tokens, real = pack_windows(windows, EOS, chunk)
    batch = Batch(tokens, np.zeros(3, np.int64), real=real)
    expected = [(row, each) for row, window in enumerate(windows) for each in documents_of(window, chunk)]
    assert [(row, each.tolist()) for row, each, _ in batch.documents()] == expected
    assert not (np.nonzero(real & ~batch.masks()[1])[1] % chunk).any()


def test_masks_need_to_know_what_ends_a_document(tmp_path):
    shards = write_documents(tmp_path / "shards")
    with pytest.raises(InputError, match=r"set data\.eos_id or data\.tokenizer"):
        open_dataset(small_recipe(shards, tmp_path, MASKED | {"data.eos_id": None}))
    with pytest.raises(InputError, match="outside the vocabulary"):
        open_dataset(small_recipe(shards, tmp_path, MASKED | {"data.eos_id": 67}))
    assert "documents end in id 0" in open_dataset(small_recipe(shards, tmp_path, MASKED)).summary(10)[-1]


def test_the_tokenizer_says_what_ends_a_document(tmp_path):
    tokenizer = small_tokenizer()
    for name, content in tokenizer.files().items():
        (tmp_path / name).write_bytes(content)
    named = {"data.eos_id": None, "data.tokenizer": tmp_path, "model.vocab_size": tokenizer.size}
    corpus = open_dataset(small_recipe(write_documents(tmp_path / "shards"), tmp_path, MASKED | named))
    assert f"documents end in id {tokenizer.eos_id}:" in corpus.summary(10)[-1]
