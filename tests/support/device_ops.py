"""`besra.ops` with `device=` bound to the device under test."""

from functools import partial
from types import SimpleNamespace

import besra.ops
from tests.support.device import get_test_device

_WITHOUT_DEVICE = ("Kept", "Quantised", "box_convert")


def _bind_device(name):
    member = getattr(besra.ops, name)
    return member if name in _WITHOUT_DEVICE else partial(member, device=get_test_device())


ops = SimpleNamespace(**{name: _bind_device(name) for name in besra.ops.__all__})
