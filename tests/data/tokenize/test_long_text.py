import pytest
from tokenizer_families import FAMILIES, RARE, documents, write_tokenizer

from ncp.analysis.eval.passages import text_passages
from ncp.data.tokenize import long_text
from ncp.data.tokenize.tokenizer import Tokenizer
from ncp.data.tokenize.tokenizer_files import load_tokenizer


@pytest.mark.parametrize("family", FAMILIES)
def test_a_long_document_is_evaluated_in_pieces_with_the_ids_of_the_whole(tmp_path, monkeypatch, family):
    library, text = write_tokenizer(tmp_path, family), "".join(documents(1, 150, [*RARE, "日本語。茶", "12345"]))
    (tmp_path / "long.txt").write_text(text, encoding="utf-8")
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(long_text, "PIECE_CHARACTERS", 100)
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    passages = text_passages(str(tmp_path / "long.txt"), load_tokenizer(str(tmp_path)), 64, None, "text")
    predicted = [token for each in passages for token in each.tokens[each.first :].tolist()]
    assert predicted == library.encode(text, add_special_tokens=False).ids
    assert max(lengths) <= 2 * long_text.CONTEXT_CHARACTERS < len(text) / 4
