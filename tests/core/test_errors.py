import sys

import pytest

from endorl.core.errors import make_missing_extra_error


@pytest.mark.parametrize(
    ("version", "extra", "lacks_build"),
    [((3, 14), "onnx", False), ((3, 15), "onnx", True), ((3, 15), "video", False)],
)
def test_a_missing_extra_is_reported_with_its_availability(version, extra, lacks_build):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "version_info", version)
        message = str(make_missing_extra_error("This", extra))
    assert ("has no build" in message) == lacks_build
    assert message.endswith(f'pip install ".[{extra}]"')
