"""Detects optional 64-bit Arm instructions through the operating system, as LLVM does not report them."""

import ctypes
import sys
from typing import NamedTuple

_AT_HWCAP = 16


class _FeatureKeys(NamedTuple):
    hwcap_mask: int
    """Linux: bits of AT_HWCAP, all of which must be set."""
    sysctl_name: bytes
    """macOS"""
    processor_feature: int
    """Windows: the argument of IsProcessorFeaturePresent."""


_FEATURES = {
    # HWCAP_ASIMDDP; PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
    "dotprod": _FeatureKeys(1 << 20, b"hw.optional.arm.FEAT_DotProd", 43),
    # HWCAP_FPHP and HWCAP_ASIMDHP; PF_ARM_V82_FP16_INSTRUCTIONS_AVAILABLE
    "fullfp16": _FeatureKeys(1 << 9 | 1 << 10, b"hw.optional.arm.FEAT_FP16", 67),
}


def detect_arm_features(system: str = sys.platform) -> dict[str, bool]:
    """Return whether each feature is present, by LLVM's name for it. An unknown `system` has none."""
    return {name: _is_present(keys, system) for name, keys in _FEATURES.items()}


def _is_present(keys: _FeatureKeys, system: str) -> bool:
    if system in ("linux", "android"):
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.restype = ctypes.c_ulong
        return getauxval(ctypes.c_ulong(_AT_HWCAP)) & keys.hwcap_mask == keys.hwcap_mask
    if system == "darwin":
        value = ctypes.c_int(0)
        size = ctypes.c_size_t(ctypes.sizeof(value))
        status = ctypes.CDLL(None).sysctlbyname(
            keys.sysctl_name, ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t(0)
        )
        return status == 0 and value.value != 0
    if system == "win32":  # On Arm, WinDLL and CDLL have the same calling convention.
        return bool(ctypes.CDLL("kernel32").IsProcessorFeaturePresent(keys.processor_feature))
    return False
