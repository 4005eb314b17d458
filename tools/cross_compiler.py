"""A pytest plugin for `test-on arm`, which has kernels compiled for ARM by a Python that isn't emulated.

Compiling under QEMU is over ten times slower. The emulated process still compiles `OWN` itself, checks that it
gets the very same machine code, and links and runs every kernel. Run as a program, this is the other Python.
"""

import os
import pickle
import re
import subprocess
import sys
from unittest import mock

from llvmlite import binding

from kdstore.kernels.toolchain import native
from kdstore.kernels.toolchain.target import target

OWN = ("rows.unit_vectors",)


def send(pipe, value):
    pickle.dump(value, pipe)
    pipe.flush()


def pytest_configure(config):
    environment = os.environ | {
        "PYTHONPATH": os.environ["CROSS_PYTHONPATH"],
        "NUMBA_CACHE_DIR": os.environ["CROSS_CACHE"],
    }
    command = [os.environ["CROSS_PYTHON"], __file__]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    config.add_cleanup(server.communicate)
    send(server.stdin, target())
    compile_here = native._object_code

    def object_code(name, signature):
        send(server.stdin, (name, signature))
        code = pickle.load(server.stdout)
        assert name not in OWN or code == compile_here(name, signature), "the two compilers disagree"
        return code

    native._object_code = object_code


def serve(requests, replies):
    triple, cpu, features = pickle.load(requests)
    with (
        mock.patch.object(binding, "get_process_triple", return_value=triple),
        mock.patch.dict(os.environ, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features),
    ):
        target()  # which is remembered
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    layout = binding.Target.from_triple(triple).create_target_machine().target_data
    assembly_for_host = native._assembly

    def assembly(name, types):
        text = re.sub(r"(?m)^target triple = .*", f'target triple = "{triple}"', assembly_for_host(name, types))
        return re.sub(r"(?m)^target datalayout = .*", f'target datalayout = "{layout}"', text)

    native._assembly = assembly
    while requests.peek(1):
        send(replies, native._object_code(*pickle.load(requests)))


if __name__ == "__main__":
    serve(sys.stdin.buffer, sys.stdout.buffer)
