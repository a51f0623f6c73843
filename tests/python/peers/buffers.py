"""The other side of buffers.rs. Each side checks what it receives, and answers with new data."""

import asyncio

SIZES = [0, 1, 8191, 8192, 8193, 65537, 10_000_000]
TAGS = [0, 1, 2**61 - 1, 2**61, 2**63, 2**64 - 1]
FRAME_COUNTS = [1, 3, 99, 100, 101, 250]


async def send_and_recv(peer):
    ep = await peer.endpoint()
    for tag in [None, 7]:
        for seed, size in enumerate(SIZES):
            buffer, answer = peer.empty(size), peer.pattern(seed + 100, size)
            peer.synchronize()
            await ep.recv(buffer, tag=tag)
            peer.check(buffer, seed, size)
            await ep.send(answer, tag=tag)
            await ep.send(answer, tag=tag)
    return ep


async def integer_tags(peer):
    ep = await peer.endpoint()
    for seed, tag in enumerate(TAGS):
        buffer = peer.empty(16)
        await ep.recv(buffer, tag=tag)
        peer.check(buffer, seed, 16)
        await ep.send(peer.pattern(seed + 100, 16), tag=tag)
    return ep


async def tags_out_of_order(peer):
    ep = await peer.endpoint()
    await asyncio.gather(
        *(ep.send(peer.pattern(tag, 100_000), tag=tag) for tag in range(1, 9)),
        ep.send(peer.pattern(0, 8)),
    )
    return ep


async def objects(peer):
    def allocate(size):
        buffer = peer.empty(size)
        peer.synchronize()
        return buffer

    ep = await peer.endpoint()
    for tag in [None, 7]:
        for seed, size in enumerate(SIZES):
            peer.check(await ep.recv_obj(tag=tag, allocator=allocate), seed, size)
            answer = peer.pattern(seed + 100, size)
            peer.synchronize()
            await ep.send_obj(answer, tag=tag)
    return ep


async def multi(peer):
    ep = await peer.endpoint()
    for tag in [None, 7]:
        for count in FRAME_COUNTS:
            sizes = [[5, 0, 9000][i % 3] for i in range(count)]
            frames = await ep.recv_multi(tag=tag)
            for seed, (frame, size) in enumerate(zip(frames, sizes, strict=True)):
                peer.check(frame, seed, size)
            answer = [peer.pattern(seed + 100, size) for seed, size in enumerate(sizes)]
            peer.synchronize()
            await ep.send_multi(answer, tag=tag)
    return ep


async def echo(peer):
    ep = await peer.endpoint()
    await ep.send_obj(await ep.recv_obj())
    return ep
