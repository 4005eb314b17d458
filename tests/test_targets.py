"""Machines other than this one: each has its own cached kernels, and a linker that can load them."""

import json

from storage_checks import finish, start

SEARCH = """
    import brute
    points = np.random.default_rng(0).random((300, 2))
    index = kdstore.build(None, points)
    assert index.nearest(points, 3).ids.tolist() == brute.nearest(points, points, 3)[1].tolist()
"""


def test_two_architectures_share_no_cached_kernel_even_for_a_generic_processor(path, monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    script = """
        from llvmlite import binding
        binding.get_process_triple = lambda: sys.argv[2]
        from kdstore.kernels.toolchain import native
        print(native._cache_folder())
    """
    triples = ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "x86_64-unknown-linux-gnu"]
    first, other, again = (finish(start(script, path, triple)) for triple in triples)

    assert first == again != other


def test_arm_gets_the_linker_that_knows_its_relocations_and_kernels_run_under_it(path):
    script = """
    from llvmlite import binding
    from kdstore.kernels.toolchain import native
    create, target = binding.create_lljit_compiler, native.target
    binding.create_lljit_compiler = lambda **options: (print(json.dumps(options)), create(**options))[1]
    native.target = lambda: target()._replace(triple="aarch64-unknown-linux-gnu")
    native._linker()
    native.target = target
    """
    assert json.loads(finish(start(script + SEARCH, path))) == {"use_jit_link": True}
