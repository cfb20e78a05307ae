"""What a dry run knows of single aten operators, by their names without the overload."""

from __future__ import annotations

# These do not look at values, or consist of other operators that do.
LEFT_ALONE = (
    *("set", "resize", "_resize", "record_stream", "is_", "sym_", "lift", "_unsafe_view"),
    *("unsafe_", "_has_", "_nested", "_sparse", "sparse", "_fw_", "_make_dual", "_new_zeros"),
    *("_test", "_foobar", "dense_dim", "_dim", "_nnz", "qscheme", "q_", "empty"),
)

# These cost no more than their result, however large their input, such as a data set, is.
LOOKUPS = frozenset(("index", "index_select", "embedding", "gather", "take"))

# After these, nothing is left of what their first argument held.
OVERWRITING = frozenset(("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_"))

# The shapes of their results depend on values.
DATA_DEPENDENT = frozenset(
    (
        *("nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "unique_consecutive"),
        *("unique_dim_consecutive", "equal", "allclose"),
    )
)

# Their last result holds indices into a dimension, which is the argument at this place.
INDEXING = {"argmax": 1, "argmin": 1, "max": 1, "min": 1, "sort": 1, "topk": 2}

# What a skipped check answers, so that the job finds nothing wrong with its values.
ANSWERS = {"all": True, "_is_all_true": True}

# A made-up value must not trip these.
ASSERTIONS = frozenset(
    ("_assert_async", "_functional_assert_async", "_amp_foreach_non_finite_check_and_unscale_")
)
