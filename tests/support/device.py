"""The device under test, which `pytest --device` selects."""

_name = "cpu"


def get_test_device():
    """Return the name to pass as `device=`. Tests can use the `device` fixture instead."""
    return _name


def set_test_device(name):
    global _name
    _name = name
