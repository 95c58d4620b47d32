"""The CPU kernels compile to SIMD for processors other than this one."""

import re

import pytest
from graphs import GRAPHS
from llvmlite import binding

from nesterov.kernels.cpu.compiler import Processor, new_module, optimized
from nesterov.kernels.cpu.loops import Loops

TARGETS = {
    "x86_64-pc-windows-msvc": ("haswell", r"vsqrtps\s+.*%ymm"),
    "x86_64-apple-darwin": ("skylake-avx512", r"vsqrtps\s+.*%zmm"),
    "arm64-apple-darwin": ("apple-m1", r"fsqrt\.4s"),
    "aarch64-unknown-linux-gnu": ("neoverse-n1", r"fsqrt\s+v\d+\.4s"),
}


@pytest.mark.parametrize("triple", TARGETS)
@pytest.mark.parametrize("mode", ["float32", "float16", "corrected"])
def test_the_body_is_vectorised_and_calls_no_runtime_helper(triple, mode):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        binding.Target.from_triple(triple)
    except RuntimeError:
        pytest.skip("this build of llvmlite lacks that target")
    processor, vector_root = TARGETS[triple]
    Loops(source := new_module(target := Processor(triple, processor, "")), *GRAPHS[mode]())
    module, machine = optimized(source, target)
    assembly = machine.emit_assembly(module)
    assert re.search(vector_root, assembly)
    assert not re.search(r"__(extend|trunc|gnu_)", assembly)
