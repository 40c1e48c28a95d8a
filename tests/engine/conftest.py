import shutil

import pytest

from jax_infer import LLM
from tests import byte_tokenizer
from tests.support import TINY_LLAMA, TINY_PAGE_BYTES


@pytest.fixture(scope="session")
def tiny():
    return LLM(TINY_LLAMA, seed=0, max_num_seqs=4)


@pytest.fixture(scope="session")
def cramped(tmp_path_factory):
    """With a tokenizer, and so few pages and tokens a step that requests have to take turns."""
    byte_tokenizer.write(folder := tmp_path_factory.mktemp("tokenizer"))
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 48}
    return LLM(TINY_LLAMA, tokenizer=folder, kv_cache_bytes=5 * TINY_PAGE_BYTES, seed=0, **limits)


@pytest.fixture
def folder(tmp_path):
    """A copy of the tiny checkpoint, to edit."""
    return shutil.copytree(TINY_LLAMA, tmp_path / "tiny")


@pytest.fixture
def with_tokenizer(folder):
    """The same, with a tokenizer and a chat template."""
    byte_tokenizer.write(folder)
    return folder
