"""Loads the plug-in and runs it: host.py LIBRARY keep|unload|reload TASK ADDRESS."""

import _ctypes
import ctypes
import os
import sys
from concurrent.futures import ThreadPoolExecutor

path, mode, *arguments = sys.argv[1:]
arguments = [os.fsencode(argument) for argument in arguments]


def load_and_run():
    library = ctypes.CDLL(path)
    library.plugin_run.restype = ctypes.c_uint8
    if mode == "keep":
        return library.plugin_run(*arguments)

    # glibc ignores dlclose while any thread has one of the library's thread-local destructors
    # to run, so the call gets a thread of its own, and every thread ends first.
    with ThreadPoolExecutor() as pool:
        status = pool.submit(library.plugin_run, *arguments).result()
    while len(os.listdir("/proc/self/task")) > 1:
        os.sched_yield()
    _ctypes.dlclose(library._handle)
    return status


sys.exit(max(load_and_run() for _ in range(2 if mode == "reload" else 1)))
