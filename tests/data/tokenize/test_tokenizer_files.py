"""A tokenizer's files are blamed for their own faults, and for no others."""

import json

import pytest
import tokenizers
from tokenizer_families import write_tokenizer

from ncp.data.tokenize import tokenizer_files
from ncp.errors import InputError


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path, "byte-level")
    return tmp_path


def added_tokens(listed):
    return json.dumps({"added_tokens_decoder": listed}).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer_config.json", b"{"),
        ("tokenizer_config.json", b"[]"),
        ("tokenizer_config.json", added_tokens(["<a>"])),
        ("tokenizer_config.json", added_tokens({"first": {"content": "<a>"}})),
        ("tokenizer_config.json", added_tokens({str(1 << 32): {"content": "<a>"}})),
        ("tokenizer_config.json", added_tokens({"900": "<a>"})),
        ("tokenizer_config.json", added_tokens({"900": {"special": True}})),
        ("special_tokens_map.json", added_tokens({"900": {"content": "<a>", "special": "yes"}})),
        ("generation_config.json", b'{"eos_token_id": [5, "</s>"]}'),
        ("config.json", b'{"bos_token_id": 4294967296}'),
        ("chat_template.jinja", b"\xff"),
        ("additional_chat_templates/tools.jinja", b"\xff"),
    ],
)
def test_a_damaged_side_file_is_named(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=f"/{name} is damaged"):
        tokenizer_files.load_tokenizer(str(folder))


@pytest.mark.parametrize("content", [b"", b"{}", b"\xff"])
def test_a_damaged_tokenizer_is_named(folder, content):
    (folder / "tokenizer.json").write_bytes(content)
    with pytest.raises(InputError, match="is not a tokenizer"):
        tokenizer_files.load_tokenizer(str(folder))


class WithoutMethods:
    """Stands for a release of the library with another API."""


class OnlyParses:
    """Stands for a release that parses the file but lacks the methods that we then call, as 1.0 does."""

    @classmethod
    def from_str(cls, definition):
        return cls()


@pytest.mark.parametrize("library", [WithoutMethods, OnlyParses])
def test_another_api_is_not_blamed_on_the_files(folder, monkeypatch, library):
    monkeypatch.setattr(tokenizers, "Tokenizer", library)
    with pytest.raises(AttributeError):
        tokenizer_files.load_tokenizer(str(folder))
