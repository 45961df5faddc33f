import numpy as np
import pytest

from raytok.loading.reference import MAX_IDS_WITH_GIL, Reference
from tests.assets import expected, oracle
from tests.hard_text import prose
from tests.small_tokenizers import small


@pytest.mark.parametrize("count", [MAX_IDS_WITH_GIL + 1, 3 * MAX_IDS_WITH_GIL, 20_001])
def test_a_long_decode_lists_its_ids_in_slices_so_that_it_never_keeps_the_gil(count):
    listed = []

    class Watched(np.ndarray):
        def tolist(self):
            listed.append(len(self))
            return super().tolist()

    source = small("plain")
    ids = expected(source, ["潮水 " + prose(200_000)], False)[0][:count]
    reference = Reference((source / "tokenizer.json").read_text(), "plain")
    assert reference.decode(np.array(ids, np.int32).view(Watched)) == oracle(source).decode(ids)
    assert (sum(listed), max(listed)) == (count, MAX_IDS_WITH_GIL)
