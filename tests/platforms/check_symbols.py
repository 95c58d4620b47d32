"""A kernel that calls a function which the process lacks is refused before it can crash."""

import numpy as np
import pytest
from llvmlite import binding

from nesterov import _fallbacks
from nesterov.kernels.cpu import arithmetic, builder
from nesterov.kernels.cpu.symbols import imported_symbols
from nesterov.numpy import from_rule
from nesterov.rules import rule


def test_a_missing_function_gives_one_warning_and_the_plain_path(monkeypatch):
    @rule()
    def squashed(xp, weight, grad, state, t):
        return xp.tanh(grad)

    def call_missing_function(emitter, name, *rest):
        return builder.call(emitter, "no_such_function" if name.startswith("llvm.tanh") else name, *rest)

    monkeypatch.setattr(arithmetic, "call", call_missing_function)
    monkeypatch.setattr(_fallbacks, "failed", set())
    weights = np.zeros(3), np.zeros(3)
    with pytest.warns(RuntimeWarning, match="cannot use its cpu kernels.*no_such_function") as caught:
        optimizers = [from_rule(squashed)(weight) for weight in weights]
    assert len(caught) == 1
    for optimizer in optimizers:
        optimizer.step(np.ones(3))
    np.testing.assert_allclose(weights, -np.tanh(1))


@pytest.mark.parametrize(
    "triple", ["arm64-apple-darwin", "x86_64-apple-darwin", "aarch64-unknown-linux-gnu", "x86_64-pc-windows-msvc-elf"]
)
def test_imports_are_read_from_each_kind_of_object_file(triple):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(codemodel="large", reloc="static")
    except RuntimeError:
        pytest.skip("this build of llvmlite lacks that target")
    module = binding.parse_assembly("""
        declare void @__helper()
        declare void @never_called()
        define double @own(double %x) {
            call void @__helper()
            %remainder = frem double %x, 3.0
            ret double %remainder
        }
    """)
    assert sorted(imported_symbols(machine.emit_object(module))) == ["__helper", "fmod"]
