"""Pytrees to and from named arrays."""

import numpy as np
import pytest

from endorl.core.errors import StorageError
from endorl.storage.serialization import from_arrays, to_arrays

TREE = {"a": np.ones(2), "b": [np.zeros(2), "a constant"]}


def test_arrays_are_matched_by_name_not_position():
    arrays = dict(reversed(to_arrays("tree", TREE).items()))
    restored = from_arrays("tree", {"a": np.empty(2), "b": [np.empty(2), "a constant"]}, arrays)
    np.testing.assert_equal(restored, TREE)


@pytest.mark.parametrize(
    "template", [TREE | {"a": np.ones(3)}, TREE | {"c": np.ones(2)}, {"a": np.ones(2)}]
)
def test_rejects_a_template_with_other_keys_or_shapes(template):
    with pytest.raises(StorageError, match="tree/"):
        from_arrays("tree", template, to_arrays("tree", TREE))
