import shutil

import pytest

from jax_infer import LLM
from tests import byte_tokenizer
from tests.support import TINY_LLAMA


@pytest.fixture(scope="module")
def tiny():
    return LLM(TINY_LLAMA, seed=0)


@pytest.fixture
def folder(tmp_path):
    """A copy of the tiny checkpoint, to edit."""
    return shutil.copytree(TINY_LLAMA, tmp_path / "tiny")


@pytest.fixture
def with_tokenizer(folder):
    """The same, with a tokenizer and a chat template."""
    byte_tokenizer.write(folder)
    return folder
