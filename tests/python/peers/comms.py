"""The other side of comms.rs and values.rs, through Dask's own comms and servers."""

import asyncio
import os
import pickle
import zlib

import dask
import numpy as np
from distributed.core import Server, rpc
from distributed.protocol import Serialized, to_serialize
from distributed.protocol.serialize import ToPickle, serialize_and_split

DTYPES = ["?", "i1", "u2", ">i4", "f2", "f8", "c16", "M8[ns]", "S3", "U2"]


async def serve(peer):
    def fail():
        raise ValueError("no <such> luck")

    async def stall():
        peer.tell("stalled")
        await asyncio.Future()

    handlers = {"add": lambda a, b: a + b, "fail": fail, "stall": stall}
    server = Server(handlers)
    await server.listen("ucx://127.0.0.1:0")
    await server
    peer.tell(server.address)
    await peer.hear()
    return server


async def call(peer):
    async with rpc(f"ucx://127.0.0.1:{peer.options.port}") as rust:
        doubled = await rust.double(x=to_serialize(np.arange(6.0).reshape(2, 3)))
        np.testing.assert_array_equal(doubled, [[0, 2, 4], [6, 8, 10]])
        await rust.note(text="unanswered", reply=False)
        assert await rust.notes() == ("unanswered",)
        assert await rust.notes(close=True) == ("unanswered",)
        # That closed the comm, so this one is new.
        assert await rust.notes() == ("unanswered",)
        try:
            await rust.nonsense()
        except Exception as error:  # noqa: BLE001 - Dask raises that very class
            assert str(error) == "no handler for nonsense", error
        else:
            raise AssertionError("the call did not raise")


async def plain_values(peer):
    comm = await peer.comm()
    assert comm.handshake_options == {"pickle-protocol": 5, "compression": None}
    value = {
        "none": None,
        "flag": True,
        "ints": (-(2**63), 0, 2**64 - 1),
        "float": 0.5,
        "text": "é\0",
        "bytes": b"\xff",
        ("tuple", 1): {},
    }
    assert await comm.read() == value
    await comm.write({**value, "set": {1, 2}})
    assert await comm.read() == {**value, "set": {1, 2}}
    return comm


async def arrays(peer):
    xp = peer.xp
    comm = await peer.comm()
    grid = xp.arange(24, dtype="i4").reshape(2, 3, 4)
    sent = {
        "c": grid,
        "fortran": xp.asfortranarray(grid),
        "strided": grid[:, :, ::2],
        "new axis": grid[0, 0][None, :],
        "scalar": xp.asarray(7, dtype="i4"),
        "empty": xp.empty((0, 3), dtype="i4"),
        "large": xp.arange(3_000_000, dtype="i4"),
    }
    await comm.write({name: to_serialize(array) for name, array in sent.items()})

    # Rust builds these anew from what it read.
    received = await comm.read()
    assert received.keys() == sent.keys()
    for name, array in sent.items():
        assert type(received[name]) is xp.ndarray, (name, type(received[name]))
        assert received[name].dtype == array.dtype, name
        assert xp.array_equal(received[name], array), name
    assert received["fortran"].flags.f_contiguous
    received["c"][0, 0, 0] = 1
    return comm


async def dtypes(peer):
    comm = await peer.comm()
    sent = [np.arange(6).astype(dtype).reshape(3, 2) for dtype in DTYPES]
    await comm.write([(a.dtype.str, a.itemsize, to_serialize(a)) for a in sent])
    for (_, _, received), array in zip(await comm.read(), sent, strict=True):
        np.testing.assert_array_equal(received, array, strict=True)
    return comm


async def split_arrays(peer):
    comm = await peer.comm()
    shard = dask.utils.parse_bytes(dask.config.get("distributed.comm.shard"))
    array = np.arange(shard // 8 + 1000, dtype="u8")
    await comm.write(to_serialize(array))
    assert np.array_equal(await comm.read(), array)
    return comm


class Trap:
    """Unpickles as the id of the process that does it."""

    def __reduce__(self):
        return os.getpid, ()


async def opaque_objects(peer):
    comm = await peer.comm()
    sent = {
        "objects": np.array([None, "x"]),
        "records": np.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")]),
        "masked": np.ma.masked_array([1, 2], mask=[0, 1]),
        "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
        "collection": [np.arange(2), np.arange(2)],
    }
    message = {name: to_serialize(value) for name, value in sent.items()}
    await comm.write(
        {**message, "trap": to_serialize(Trap()), "graph": ToPickle(Trap())}
    )

    assert await comm.read() == pickle.dumps(Trap(), protocol=5)
    received = await comm.read()
    assert received["trap"] == received["graph"] == os.getpid()
    for name, value in sent.items():
        assert repr(received[name]) == repr(value), name
    return comm


async def compressed_arrays(peer):
    comm = await peer.comm()
    array = np.zeros(100_000)
    header, (frame,) = serialize_and_split(array)
    header["compression"] = ("zlib",)
    await comm.write(Serialized(header, [zlib.compress(frame)]))
    assert np.array_equal(await comm.read(), array)
    return comm
