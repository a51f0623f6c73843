"""Plays the Python side of one test: `peer.py MODULE.SCENARIO [--port PORT]`.

It connects to that port of 127.0.0.1, or else listens and prints its own. Lines on standard
output and input keep it in step with the test. It prints "done" when the scenario has passed, and
exits when its input ends.
"""

import argparse
import asyncio
import importlib
import os
import sys
import traceback

import numpy as np

HOST = "127.0.0.1"

# Dask's choice. In ucxx's default mode, calls time out waiting for its own thread on a busy machine.
os.environ.setdefault("UCXPY_PROGRESS_MODE", "blocking")


class Peer:
    """What a scenario is given."""

    def __init__(self, options):
        self.options = options
        self.xp = importlib.import_module("cupy" if options.cupy else "numpy")
        # For CuPy, this makes the CUDA context, which must come before UCX's.
        self.xp.zeros(1)
        self.listener = None
        self.accepted = asyncio.Queue()

    async def endpoint(self, **settings):
        """The next ucxx connection."""
        import ucxx

        if self.options.port:
            return await ucxx.create_endpoint(HOST, self.options.port, **settings)
        if self.listener is None:
            self.listener = ucxx.create_listener(self.hand_over, **settings)
            self.tell(f"{HOST}:{self.listener.port}")
        return await self.accepted.get()

    async def comm(self, **settings):
        """The next Dask connection."""
        from distributed.comm import connect, listen

        if self.options.port:
            return await connect(f"ucx://{HOST}:{self.options.port}", **settings)
        if self.listener is None:
            self.listener = await listen(f"ucx://{HOST}:0", self.hand_over, **settings)
            self.tell(self.listener.contact_address)
        return await self.accepted.get()

    async def hand_over(self, connection):
        await self.accepted.put(connection)

    def tell(self, line):
        print(line, flush=True)

    async def hear(self):
        line = await asyncio.to_thread(sys.stdin.readline)
        return line.strip()

    def pattern(self, seed, size):
        """The same bytes as the tests' `pattern`, in this peer's kind of memory."""
        period = ((np.arange(251) + 7 * seed) % 251).astype("u1")
        return self.xp.asarray(np.resize(period, size))

    def empty(self, size):
        return self.xp.full(size, 255, dtype="u1")

    def check(self, buffer, seed, size):
        on_device = hasattr(buffer, "__cuda_array_interface__")
        assert on_device == self.options.cupy, type(buffer)
        assert self.xp.array_equal(self.xp.asarray(buffer), self.pattern(seed, size))

    def synchronize(self):
        """Waits for CuPy's kernels, as ucxx knows nothing of streams."""
        if self.options.cupy:
            self.xp.cuda.Device().synchronize()


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("scenario")
    parser.add_argument("--port", type=int)
    parser.add_argument("--cupy", action="store_true")
    options = parser.parse_args()
    module, name = options.scenario.split(".")

    try:
        peer = Peer(options)
        # What a scenario returns stays open until the test has finished with it.
        _kept = await getattr(importlib.import_module(module), name)(peer)
    except Exception:  # noqa: BLE001
        # Before the connection closes, at which the test fails and kills this process.
        traceback.print_exc()
        os._exit(1)
    peer.tell("done")
    await peer.hear()


if __name__ == "__main__":
    asyncio.run(main())
