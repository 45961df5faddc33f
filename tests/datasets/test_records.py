from hypothesis import given
from hypothesis import strategies as st

from raytok.datasets.formats import OUTPUT_FORMATS
from raytok.datasets.records import ShardId

NUMBERS = st.builds(
    lambda power, step: max(10**power + step, 0), st.integers(0, 9), st.integers(-2, 2)
)
EXTENSIONS = [end for each in OUTPUT_FORMATS.values() for end in each.extensions]


@given(st.sets(st.builds(ShardId, NUMBERS, NUMBERS)), st.sampled_from(EXTENSIONS))
def test_names_sort_as_their_shards_do_at_any_count(shards, extension):
    names = [shard.name + extension for shard in sorted(shards)]
    assert sorted(set(names)) == names
    # A shell's locale may pass over punctuation.
    assert sorted(names, key=lambda name: name.replace(".", "")) == names
