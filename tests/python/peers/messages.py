"""The other side of messages.rs: Dask's comm, given frames that it need not understand."""

import asyncio
import random

import numpy as np
from distributed.comm import CommClosedError
from distributed.protocol import Serialized

EMPTY_FRAMES = [[0, 5, 9000], [5, 0, 0, 9000], [9000, 5, 0], [0], [0, 0, 0], []]


def raw(frames):
    """Dask sends these as they are, after one frame that counts them."""
    return Serialized({}, frames)


async def empty_frames(peer):
    def frame(position, size):
        array = peer.pattern(position, size)
        return array.get() if peer.options.cupy and position % 2 else array

    comm = await peer.comm(deserialize=False)
    for sizes in EMPTY_FRAMES:
        sent = [frame(position, size) for position, size in enumerate(sizes)]
        await comm.write(raw(sent))
        await comm.write("marker")

        for received, array in zip((await comm.read()).frames, sent, strict=True):
            on_device = hasattr(received, "__cuda_array_interface__")
            assert on_device == (not isinstance(array, np.ndarray))
            data = received.tobytes()
            assert data == array.tobytes()
        assert await comm.read() == "marker"
    return comm


async def one_echo(peer):
    comm = await peer.comm(deserialize=False)
    await comm.write(raw([peer.pattern(1, 100_000)]))
    (frame,) = (await comm.read()).frames
    peer.check(frame, 1, 100_000)
    return comm


async def two_large_messages(peer):
    comm = await peer.comm()
    for seed in [0, 10]:
        await comm.write(raw([peer.pattern(seed + i, 100_000) for i in range(2)]))
    await comm.write("marker")
    return comm


async def many_messages(peer):
    comm = await peer.comm()
    pauses = random.Random(1)
    for i in range(300):
        sizes = [10, 0, 20_000, 300_000][: i % 5]
        await comm.write([i, raw([peer.pattern(i, size) for size in sizes])])
        await asyncio.sleep(pauses.choice([0, 0.001]))
    return comm


async def many_buffers(peer):
    ep = await peer.endpoint()
    for i in range(200):
        size = [10, 20_000, 300_000][i % 3]
        await ep.send(peer.pattern(i, size))
        await ep.send_obj(peer.pattern(i, size), tag=1)
        await ep.send_multi([peer.pattern(i, size)] * 3, tag=2)
    return ep


async def several_writers(peer):
    comm = await peer.comm(deserialize=False)
    turns = [0] * 8
    for _ in range(8 * 20):
        (writer, turn), data = await comm.read()
        assert turn == turns[writer]
        turns[writer] += 1
        for frame, size in zip(data.frames, [10, 50_000], strict=True):
            peer.check(frame, writer * 20 + turn, size)
    return comm


async def read_until_closed(peer):
    comm = await peer.comm()
    for i in range(10):
        assert await comm.read() == i
    try:
        await comm.read()
    except CommClosedError:
        return
    raise AssertionError("read past the end")
