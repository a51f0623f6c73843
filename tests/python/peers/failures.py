"""The other side of failures.rs and versions.rs."""

import asyncio
import struct
import sys

import numpy as np
import ucxx


async def send_and_leave(peer):
    ep = await peer.endpoint()
    for seed in range(10):
        await ep.send(peer.pattern(seed, 100))
    await ep.close()


async def come_and_go(peer):
    while await peer.hear():
        await send_and_leave(peer)


async def send_and_leave_when_told(peer):
    """Waits for a line before it sends its half of the handshake, or else after it."""
    from ucxx._lib_async import application_context

    def pause():
        peer.tell("waiting")
        sys.stdin.readline()

    class Pausing:
        def __init__(self, endpoint):
            self.endpoint, self.stream_recv = endpoint, endpoint.stream_recv

        def stream_send(self, greeting):
            pause()
            return self.endpoint.stream_send(greeting)

    in_handshake = await peer.hear() == "true"
    count = int(await peer.hear())
    if in_handshake:
        exchange = application_context.exchange_peer_info
        application_context.exchange_peer_info = lambda endpoint, **rest: exchange(
            Pausing(endpoint), **rest
        )
    ep = await peer.endpoint()
    if not in_handshake:
        pause()
    for seed in range(count):
        await ep.send(peer.pattern(seed, 4000))
    await ep.close()


async def write_and_leave(peer):
    comm = await peer.comm()
    for i in range(10):
        await comm.write(i)
    await comm.close()


async def stall_between_frames(peer):
    ep = await peer.endpoint()
    await send_preamble(ep, [1, 100_000, 100_000])
    await ep.send(b"\xc0")
    return ep


async def send_preamble(ep, sizes, is_cuda=None):
    count = len(sizes)
    await ep.send(struct.pack("?Q", False, count))
    await ep.send(
        struct.pack(f"{count}?{count}Q", *(is_cuda or [False] * count), *sizes)
    )


async def broken_framing(peer):
    """Breaks one connection in each way that the test names, and sees it closed."""

    async def frame_of(ep, size):
        await send_preamble(ep, [1, 100])
        await ep.send(b"\xc0")
        await ep.send(bytes(size))

    async def short_sizes(ep):
        await ep.send(struct.pack("?Q", False, 3))
        await ep.send(bytes(8))

    faults = {
        "short frame": lambda ep: frame_of(ep, 99),
        "long frame": lambda ep: frame_of(ep, 101),
        "short count": lambda ep: ep.send(bytes(3)),
        "short sizes": short_sizes,
        "no frames": lambda ep: ep.send(struct.pack("?Q", False, 0)),
        "2^60 frames": lambda ep: ep.send(struct.pack("?Q", False, 2**60)),
        "2^60 bytes": lambda ep: send_preamble(ep, [1, 2**60]),
        "sizes overflow": lambda ep: send_preamble(ep, [1, 2**63, 2**63]),
        "2^60-byte object": lambda ep: ep.send(struct.pack("Q", 2**60)),
        "short multi header": lambda ep: ep.send(bytes(1208)),
        "101 frames in a multi header": lambda ep: ep.send(
            struct.pack("<?Q", False, 101) + bytes(1200)
        ),
    }
    while fault := await peer.hear():
        ep = await peer.endpoint()
        await faults[fault](ep)
        while not ep.closed:
            await asyncio.sleep(0.01)
        peer.tell("released")


async def broken_msgpack(peer):
    ep = await peer.endpoint()
    for header in [b"\x92\x01", b"\x92\x01\x02"]:
        await send_preamble(ep, [len(header)])
        await ep.send(header)
    return ep


async def cuda_flags(peer):
    """Marks host data as CUDA frames, which nothing else on the wire tells apart."""
    ep = await peer.endpoint()
    await send_preamble(ep, [1, 0, 100_000], is_cuda=[False, True, True])
    await ep.send(b"\xc0")
    await ep.send(peer.pattern(1, 100_000))
    return ep


async def flood(peer):
    ep = await peer.endpoint()
    for i in range(20_000):
        await ep.send(np.full(8, i, dtype="u8"))
    return ep


async def leave_unread_data(peer):
    """Sends a megabyte on each connection that the test asks for."""
    while await peer.hear():
        ep = await peer.endpoint()
        await asyncio.gather(
            *(ep.send(bytes(8000), tag=i % 4 or None) for i in range(128))
        )
        await ep.send(b"sent", tag=99)
        while not ep.closed:
            await asyncio.sleep(0.001)


async def without_error_handling(peer):
    ep = await peer.endpoint(endpoint_error_handling=False)
    await ep.send_obj(await ep.recv_obj())
    return ep


async def other_release(peer):
    """Says which UCX it has, then echoes if it can, and stays up if it cannot."""
    ucxx.init()
    peer.tell(ucxx.__ucx_version__)
    try:
        ep = await peer.endpoint()
        await ep.send_obj(await ep.recv_obj())
    except (ucxx.exceptions.UCXError, RuntimeError, TimeoutError):
        return None
    return ep
