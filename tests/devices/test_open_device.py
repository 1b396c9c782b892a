"""`open_device` without the requested device."""

from tests.support.engine import run_python


def test_a_missing_device_raises_an_error_with_a_remedy():
    script = """
        import sys, besra.devices
        sys.modules["cuda.bindings"] = None
        for name in ("cuda", "opencl:99"):
            try:
                besra.devices.open_device(name)
            except besra.Error as error:
                print(error)
    """
    missing_extra, bad_index = run_python(script).splitlines()
    assert "pip install" in missing_extra and "there is no opencl" in bad_index
