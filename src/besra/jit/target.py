"""Compilation targets: the capabilities of a device that generated code may rely on."""

import os
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias

from besra.errors import require
from besra.jit.arm_features import detect_arm_features
from besra.jit.codegen_llvm import Architecture
from besra.jit.host import get_host_info

Int8Dot: TypeAlias = Literal["", "vnni", "sdot"]


class Target(NamedTuple):
    name: str
    architecture: Architecture
    lanes: int
    """The number of float32 elements in a vector register. It is 1 on a GPU."""
    register_count: int
    """The number of vector registers."""
    l2_cache_bytes: int
    """The smallest L2 cache that is typical of cores with this instruction set."""
    features: str = ""
    multiprocessor_count: int = 0
    """The number of streaming multiprocessors of a GPU."""
    is_half_precision: bool = False
    """Whether a GPU stores feature maps as float16, or a CPU multiplies in its `native_16bit_type`."""
    int8_dot: Int8Dot = ""
    """The instruction for a dot product of four bytes, if any."""
    native_16bit_type: Literal["", "int16", "float16"] = ""
    """The 16-bit type that the CPU multiplies faster than float32, if any."""
    has_add_pipes: bool = False
    """Whether an x86 core adds vectors beside its two multiplications per cycle, as AMD's Zen does."""
    compute_capability: int = 0
    """A CUDA device's compute capability, such as 90 for 9.0."""

    @property
    def is_gpu(self) -> bool:
        """Only for selecting a back end and opening a device. Other code tests a capability."""
        return self.multiprocessor_count > 0


_X86_V2 = "+sse3,+ssse3,+sse4.1,+sse4.2,+popcnt"  # NumPy's own baseline
_X86_V3 = "+avx,+avx2,+fma,+bmi,+bmi2,+lzcnt"
_X86_V4 = "+avx512f,+avx512vl,+avx512bw,+avx512dq"
_TARGETS = [  # best first
    Target("avx512", "x86", 16, 32, 2**20, f"{_X86_V2},{_X86_V3},{_X86_V4}"),
    Target("avx2", "x86", 8, 16, 2**19, f"{_X86_V2},{_X86_V3}"),
    Target("baseline", "x86", 4, 16, 2**18, _X86_V2),
    Target("neon", "arm", 4, 32, 2**19),  # mandatory on 64-bit Arm
    Target("baseline", "arm", 4, 16, 2**18),
    Target("baseline", "other", 4, 16, 2**18),
]

_EXTENSIONS: dict[str, dict[str, dict[str, Any]]] = {
    "avx512": {"avx512vnni": {"int8_dot": "vnni"}, "sse4a": {"has_add_pipes": True}},
    "avx2": {"avxvnni": {"int8_dot": "vnni"}, "sse4a": {"has_add_pipes": True}},
    "neon": {"dotprod": {"int8_dot": "sdot"}, "fullfp16": {"native_16bit_type": "float16"}},
}
"""The optional features of each instruction set, and the `Target` fields that they set."""


@cache
def get_supported_targets() -> dict[str, Target]:
    """Return the host's targets, best first. Only the best has extensions, so the rest model older CPUs."""
    triple, host_features = get_host_info()
    architecture = {"x86_64": "x86", "aarch64": "arm", "arm64": "arm"}.get(triple.split("-")[0], "other")
    if architecture == "arm":
        host_features = {**host_features, **detect_arm_features()}
    best, *rest = (
        target._replace(native_16bit_type="int16" if architecture == "x86" else "")
        for target in _TARGETS
        if target.architecture == architecture
        and all(host_features.get(feature[1:]) for feature in target.features.split(",") if feature)
    )
    return {target.name: target for target in (enable_extensions(best, host_features), *rest)}


def enable_extensions(target: Target, host_features: Mapping[str, bool]) -> Target:
    for feature, capabilities in _EXTENSIONS.get(target.name, {}).items():
        if host_features.get(feature):
            # Without this tuning flag, LLVM splits VNNI's int16 instruction into a multiply and an add.
            features = [target.features, f"+{feature}", "+fast-dpwssd" * ("vnni" in feature)]
            target = target._replace(features=",".join(filter(None, features)), **capabilities)
    return target


def select_target() -> Target:
    """Return the best target, or the one that `BESRA_ISA` names."""
    targets = get_supported_targets()
    name = os.environ.get("BESRA_ISA", "").strip().lower() or next(iter(targets))
    require(name in targets, f"BESRA_ISA is {name!r}, but this CPU supports only {', '.join(targets)}")
    return targets[name]
