"""Turns a kernel's IR into an object file that needs only the C library to run. This takes LLVM, but not numba."""

import re
from typing import Any

from llvmlite import binding

from kdstore.kernels.toolchain.target import target
from kdstore.kernels.toolchain.words import CONSTANTS, ENTRY, constants


def object_code(assembly: str, signature: Any) -> bytes:
    """Put the signature's `Fixed` values into what `compiler.translate` returned, and optimise for the processor."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    module = binding.parse_assembly(_with_table(assembly, constants(signature)))
    for value in [*module.functions, *module.global_variables]:
        if value.name != ENTRY and not value.is_declaration:
            value.linkage = "internal"
    triple, cpu, features = target()
    addressing = {"reloc": "pic", "codemodel": "small"}
    if "windows" in triple:
        # LLVM's linker needs COFF's sections in an order that nothing assures. ELF can hold code for Windows too.
        module.triple = triple = f"{triple}-elf"
        # There the linker can put code and its constants over 2 GB apart, and would abort on 32-bit offsets.
        addressing = {"reloc": "static", "codemodel": "large"}
    machine = binding.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=3, **addressing)
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.loop_unrolling = True
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _with_table(assembly: str, values: list[int | None]) -> str:
    """Replace the blank table by a constant one, whose loads LLVM folds before it does anything else."""
    rows = ", ".join(f"[2 x i64] [i64 {int(value is not None)}, i64 {value or 0}]" for value in values)
    table = f"@{CONSTANTS} = constant [{len(values)} x [2 x i64]] [{rows}], align 16"
    assembly, found = re.subn(rf"(?m)^@{CONSTANTS} = .*$", table, assembly)
    assert found == 1
    return assembly
