"""The kernels are compiled for the platform that is emulated, and not for the machine beneath it."""

import os

from nesterov.kernels.cpu import supports_float16
from nesterov.kernels.cpu.compiler import this_processor

# The processor and system in LLVM's triple, the features that must be there, and those that must not.
EXPECTED = {
    "arm": ("aarch64", "linux", set(), {"+sve"}),
    "windows": ("x86_64", "windows", set(), set()),
    "avx2": ("x86_64", "linux", {"+avx2", "+f16c", "+fma"}, {"+avx512f"}),
    "sse4": ("x86_64", "linux", {"+sse4.2"}, {"+avx", "+f16c", "+fma"}),
}


def test_llvm_sees_the_emulated_platform():
    name = os.environ["EMULATED_PLATFORM"]
    architecture, system, present, absent = EXPECTED[name]
    triple, _, features = this_processor()
    assert triple.startswith(architecture)
    assert system in triple
    assert set(features.split(",")) & (present | absent) == present
    assert supports_float16() == (name != "sse4")
