"""Arm feature detection against a mock of each operating system. `test_arm.py` queries the real one."""

import ctypes
from types import SimpleNamespace

import pytest

from besra.jit import target
from besra.jit.arm_features import detect_arm_features

# AT_HWCAP as QEMU reports it for these CPUs
CORTEX_A53, CORTEX_A76, A64FX = 0x8FB, 0x119FFB, 0x415FFB


def mock_system(monkeypatch, hwcap=0, sysctl=(), processor_features=()):
    def sysctlbyname(name, value, *_):
        value[0] = dict(sysctl).get(name.decode(), 1)
        return 0 if name.decode() in sysctl else -1

    library = SimpleNamespace(
        getauxval=lambda key: hwcap if key.value == 16 else 0,
        sysctlbyname=sysctlbyname,
        IsProcessorFeaturePresent=lambda feature: feature in processor_features,
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)


@pytest.mark.parametrize(
    ("system", "responses", "expected"),
    [
        ("linux", {"hwcap": CORTEX_A53}, set()),
        ("linux", {"hwcap": CORTEX_A76}, {"dotprod", "fullfp16"}),
        ("linux", {"hwcap": A64FX}, {"fullfp16"}),
        (
            "darwin",
            {"sysctl": {"hw.optional.arm.FEAT_DotProd": 1, "hw.optional.arm.FEAT_FP16": 0}},
            {"dotprod"},
        ),
        ("darwin", {"sysctl": {"hw.optional.arm.FEAT_FP16": 1}}, {"fullfp16"}),
        ("win32", {"processor_features": [43]}, {"dotprod"}),
        ("win32", {"processor_features": [43, 67]}, {"dotprod", "fullfp16"}),
        ("openbsd7", {"hwcap": CORTEX_A76}, set()),
    ],
)
def test_features_come_from_the_operating_system(monkeypatch, system, responses, expected):
    mock_system(monkeypatch, **responses)
    assert {name for name, is_present in detect_arm_features(system).items() if is_present} == expected


@pytest.mark.linux
def test_the_best_target_has_the_features_that_llvm_omits(monkeypatch):
    mock_system(monkeypatch, hwcap=CORTEX_A76)
    monkeypatch.setattr(target, "get_host_info", lambda: ("aarch64-unknown-linux-gnu", {"neon": True}))
    best = target.get_supported_targets.__wrapped__()["neon"]
    assert (best.features, best.int8_dot, best.native_16bit_type) == ("+dotprod,+fullfp16", "sdot", "float16")
