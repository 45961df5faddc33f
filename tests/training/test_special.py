import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raytok.data.rows import Rows, offsets_of
from raytok.engines.options import EncodeOptions
from raytok.training.special import count_inside

IDS = st.integers(0, 11)
FRAMES = st.lists(IDS, max_size=2).map(tuple)


@given(st.lists(st.lists(IDS, max_size=6)), FRAMES, FRAMES, st.frozensets(IDS, max_size=4))
def test_the_counts_are_those_of_looking_at_every_id(rows, before, after, wanted):
    ids = np.array([token for row in rows for token in row], np.int32)
    batch = Rows(ids, offsets_of(list(map(len, rows))))
    inner = (row[len(before) : max(len(row) - len(after), 0)] for row in rows)
    counts = count_inside(batch, EncodeOptions(before, after), wanted, 12)
    assert counts.tolist() == [sum(token in wanted for token in row) for row in inner]
