import pytest

from betahat.data import lazy_sources


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    """Make every source span many chunks. `monkeypatch.undo()` restores the default size."""
    monkeypatch.setattr(
        lazy_sources, "_compute_chunk_row_count", lambda column_count: 7 if column_count < 3 else 53
    )
