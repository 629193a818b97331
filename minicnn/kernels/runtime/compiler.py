"""Numba's compiler, without the work that these kernels do not need.

Numba optimizes each function that a kernel calls, and generates machine code for it, before it inlines the
function and does both again. Here a helper stays LLVM IR until a kernel links it. A kernel that is written in
explicit SIMD also skips LLVM's loop vectorizer and its partial unrolling, which would only multiply the code
that remains to compile.

The classes override private methods of Numba's `JITCodeLibrary`, an LLVM module with one function.
"""

import gc
from typing import Any

from llvmlite import binding
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# Numba's passes for closures, array expressions and `inline="always"`, none of which kernels use.
_UNUSED_PASSES = {"inline_closure_likes", "nopython_rewrites", "inline_inlinables"}


class _Library(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        # These turn Numba's stack variables into registers, which shrinks the IR.
        self._run_passes(module, "sroa", "simplify_cfg")

    def _run_passes(self, module: Any, *names: str) -> None:
        passes = binding.create_new_module_pass_manager()
        for name in names:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, self._create_pass_builder())

    def _create_pass_builder(self) -> Any:
        options = binding.create_pipeline_tuning_options(speed_level=2)
        return binding.create_pass_builder(self._codegen._tm, options)

    def _inline_helpers(self) -> None:
        for function in self.get_defined_functions():
            if function.linkage == binding.Linkage.linkonce_odr:  # Numba's mark of a linked function.
                function.linkage = "internal"  # Another cached kernel may have other code by this name.
                if b"noinline" not in b" ".join(function.attributes):
                    function.add_function_attribute("alwaysinline")
        self._run_passes(self._final_module, "always_inliner", "global_dead_code_eliminate")


class ScalarLibrary(_Library):
    """A kernel that gets Numba's full optimization, in which LLVM may vectorize loops."""

    def _optimize_final_module(self) -> None:
        self._inline_helpers()
        super()._optimize_final_module()


class SimdLibrary(_Library):
    """A kernel that gets only LLVM's simplification pipeline, which still unrolls constant loops."""

    def _optimize_final_module(self) -> None:
        self._inline_helpers()
        for function in self.get_defined_functions():
            builder = self._create_pass_builder()
            builder.getFunctionPassManager().run(function, builder)
        # Numba does not cache a module that retains the unused address of a helper's Python object.
        self._run_passes(self._final_module, "global_dead_code_eliminate")


class InlineLibrary(_Library):
    """A helper, which gets no machine code of its own."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # Numba keeps this copy for the callers.
        for function in self.get_defined_functions():
            function.linkage = "available_externally"  # LLVM generates no code for these.
        super()._finalize_final_module()


class SubroutineLibrary(InlineLibrary):
    """A helper that stays a separate function in each kernel that links it."""

    def _optimize_final_module(self) -> None:
        for function in self.get_defined_functions():
            if function.linkage == binding.Linkage.external:
                function.add_function_attribute("noinline")


def create_pipeline_class(library_class: type[_Library]) -> type[Compiler]:
    """Return a `pipeline_class` for `numba.njit` that compiles into a `library_class`."""

    class Pipeline(Compiler):
        def define_pipelines(self) -> Any:
            [pipeline] = super().define_pipelines()
            pipeline.passes = [entry for entry in pipeline.passes if entry[0].name() not in _UNUSED_PASSES]
            return [pipeline]

        def compile_extra(self, function: Any) -> Any:
            self.state.library = library_class(self.state.targetctx.codegen(), function.__qualname__)
            self.state.library.enable_object_caching()
            was_collecting = gc.isenabled()
            gc.disable()  # Collections would traverse the compiler's growing graph of objects many times.
            try:
                return super().compile_extra(function)
            finally:
                if was_collecting:
                    gc.enable()

    return Pipeline
