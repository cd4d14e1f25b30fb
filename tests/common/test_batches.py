from hypothesis import given
from hypothesis import strategies as st

from cogformers.common.inference import batches_by_length


@given(lengths=st.lists(st.integers(0, 90), max_size=60), size=st.integers(1, 400), padding=st.integers(0, 300))
def test_each_row_is_in_one_batch_within_the_limits(lengths, size, padding):
    batches = list(batches_by_length(lengths, size, 9, padding))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    for batch in batches:
        tokens = [lengths[index] for index in batch]
        places = len(batch) * max(tokens)
        assert len(batch) <= 9 and places - sum(tokens) <= padding and (places <= size or len(batch) == 1)
