import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from besra import devices
from besra.devices import Cpu
from besra.devices.gpu import driver as gpu
from besra.formats import read_model
from besra.jit.target import get_supported_targets
from tests.support.detectors import REFERENCE_DETECTIONS
from tests.support.device import get_test_device, set_test_device
from tests.support.engine import TEST_OPTIONS, load_network, set_default_options
from tests.support.reference import compute_reference_outputs

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported
os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")  # vectorizing costs more time than it saves

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", help="run the tests marked any_device on this GPU, such as opencl or cuda:1")
    parser.addoption("--emulate", action="store_true", help="make --device cuda an emulator")
    parser.addoption("--all", action="store_true", help="run the tests marked as slow too")
    parser.addoption("--guard", choices=["start", "end"], help="put a guard page at that end of each buffer")


def pytest_configure(config):
    set_test_device(config.getoption("device") or "cpu")


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        gpu_name = metafunc.config.getoption("device")
        metafunc.parametrize("target", [gpu_name] if gpu_name else get_supported_targets(), indirect=True)


def is_marked(item, name):
    """A marker with arguments applies only to the cases whose name contains one of them."""
    marker = item.get_closest_marker(name)
    return marker and (not marker.args or any(word in item.name for word in marker.args))


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        items[:] = [
            x for x in items if x.get_closest_marker("any_device") and not x.get_closest_marker("cpu_only")
        ]
    is_selected_by_name = any("::" in argument for argument in config.args)
    if not (config.getoption("all") or is_selected_by_name):
        kind = get_test_device().partition(":")[0]
        markers = ["slow", "slow_on_gpu", f"slow_on_{kind}"] if config.getoption("device") else ["slow"]
        slow = [x for x in items if any(is_marked(x, name) for name in markers)]
        config.hook.pytest_deselected(items=slow)
        items[:] = [x for x in items if x not in slow]
    items.sort(key=lambda item: bool(item.get_closest_marker("runs_last")))


def pytest_collection_finish():
    """Keep the garbage collector from traversing the imported modules, which took a tenth of the time."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux's signals or limits")


@pytest.fixture(scope="session", autouse=True)
def gpu_specializations():
    """The kernel specializations whose source a GPU device has requested."""
    specializations, generate_source = {}, gpu.generate_source

    def record_specialization(specialization, dialect):
        return generate_source(specializations.setdefault(specialization, specialization), dialect)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "generate_source", record_specialization)
        yield specializations


@pytest.fixture(scope="session", autouse=True)
def patched_gpu_driver(request):
    """The patches are never undone, as finalizers call the driver until the process exits."""
    if request.config.getoption("emulate"):
        from tests.support import cuda_emulator

        cuda_emulator.install(pytest.MonkeyPatch())
    elif get_test_device().startswith("opencl"):
        from tests.support import pocl

        pocl.install(pytest.MonkeyPatch())


@pytest.fixture(scope="session")
def device():
    """The name of the device under test."""
    return get_test_device()


@pytest.fixture(autouse=True)
def require_device_use(device, monkeypatch):
    """Fail a test that runs under `--device` but opens only the CPU: it has omitted `device=`."""
    kinds, create_device = set(), devices._create_device
    if device != "cpu":
        monkeypatch.setattr(
            devices, "_create_device", lambda kind, *rest: kinds.add(kind) or create_device(kind, *rest)
        )
    yield
    assert kinds != {"cpu"}, f"the test is marked any_device, but did not use {device}"


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Keep tests out of the user's cache. Consecutive runs may share BESRA_TEST_CACHE_DIR."""
    directory = os.environ.get("BESRA_TEST_CACHE_DIR") or tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BESRA_CACHE_DIR", str(directory))
        yield


@pytest.fixture(scope="session")
def shared():
    """The directory of real models, images and golden vectors next to the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not directory.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the test data in ../shared")
    return directory


@pytest.fixture
def run_command(capsys):
    """A function that runs the CLI in this process, and returns its exit status, stdout and stderr."""
    from besra.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return exit_info.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def model(shared):
    return shared / REFERENCE_DETECTIONS["yolox"].files[0]


@pytest.fixture
def coco_images(shared):
    return sorted((shared / "images/coco128/images").glob("*.jpg"))


@pytest.fixture
def target(request, device, monkeypatch):
    """The target of each instruction set that this CPU supports, or else of the GPU under test."""
    if request.param in get_supported_targets():
        monkeypatch.setenv("BESRA_ISA", request.param)
    return devices.open_device(device).target


@pytest.fixture
def poisoned_memory(request, monkeypatch):
    """Fill new CPU memory with NaN to expose uninitialized reads, and partition even the smallest steps."""
    allocate = Cpu.allocate

    def allocate_poisoned(size):
        memory = allocate(size)
        memory[:] = 0xFF
        return memory

    monkeypatch.setattr(Cpu, "allocate", staticmethod(allocate_poisoned))
    set_default_options(monkeypatch, TEST_OPTIONS)
    if position := request.config.getoption("guard"):
        from tests.support.guards import install_guard_pages

        install_guard_pages(monkeypatch, position)


@pytest.fixture(params=["reference", "engine"])
def run_model(request, poisoned_memory):
    """A function that runs a model's files on inputs: with the NumPy references, or with the engine."""

    def run(paths, inputs, names=None):
        if request.param == "engine":
            return load_network(*paths).run(inputs, names)
        return compute_reference_outputs(read_model(*paths), inputs, names)

    return run
