from functools import cache

import pytest

import tnd
from tnd.storage.tables import base, text

from .oracles import survey


@pytest.fixture(scope="session")
def fitted():
    """A model of the survey table, by kind."""
    return cache(lambda model="lps": tnd.fit_density(survey(), model=model, rank=3, epochs=100))


@pytest.fixture
def small_parts(monkeypatch):
    """Small tables come in many parts."""
    monkeypatch.setattr(base, "_PART_CELLS", 1)
    monkeypatch.setattr(text, "_PART_BYTES", 2000)
