"""The contenders that are Python libraries. `link.rs` describes the coordinator's orders."""

import asyncio
import importlib
import json
import os
import select
import socket
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from types import ModuleType
from typing import Any

ABSENT = 77
PERIOD = 251
BLANK = 255

Json = dict[str, Any]


class Member:
    """Follows the coordinator's orders and times its own iterations."""

    def __init__(self, role: Json) -> None:
        self.role = role
        self.leads: bool = role["leads"]
        self.socket = socket.socket(fileno=0)
        self.lines = self.socket.makefile("rb")
        self.arrays = require("cupy" if role["gpu"] else "numpy")
        # This makes the CUDA context, which has to exist before UCX starts.
        self.arrays.ones(1)

    def swap_addresses(self, ours: bytes) -> bytes:
        self.send(list(ours))
        return bytes(self.recv())

    def works(self) -> Iterator[Json]:
        self.send({})
        while (work := self.recv()) is not None:
            os.sched_setaffinity(0, self.role["cores"])
            yield work
            self.send({})

    def regions(self, work: Json) -> tuple[Any, Any]:
        """Makes a region that holds the pattern, and a blank one."""
        size = work["region"]
        source = self.arrays.tile(
            self.arrays.arange(PERIOD, dtype="u1"), size // PERIOD + 1
        )
        destination = self.arrays.full(size, BLANK, dtype="u1")
        self.synchronize()
        return source[:size], destination

    def synchronize(self) -> None:
        if self.role["gpu"]:
            self.arrays.cuda.Device().synchronize()

    def address(self, region: Any) -> int:
        return int(region.data.ptr if self.role["gpu"] else region.ctypes.data)

    async def repeat(
        self,
        iteration: Callable[[], Awaitable[None]],
        poll: Callable[[], object] = lambda: None,
    ) -> None:
        """Does each run that is ordered, and calls `poll` between them."""
        self.send({})
        while True:
            while not select.select([self.socket], [], [], 0)[0]:
                poll()
                await asyncio.sleep(0)
            if (run := self.recv()) is None:
                return
            times = []
            for _ in range(run["batches"]):
                start = time.perf_counter()
                for _ in range(run["batch"]):
                    await iteration()
                times.append(time.perf_counter() - start)
            self.send(
                {
                    "elapsed": sum(times),
                    "median": statistics.median(times) / run["batch"],
                }
            )

    def check(self, received: list[Any], sent: list[Any]) -> None:
        pairs = list(zip(received, sent, strict=True))
        for ours, theirs in pairs[:: len(pairs) // 16 + 1]:
            if not self.arrays.array_equal(
                self.arrays.asarray(ours).view("u1"), theirs
            ):
                raise ValueError("the bytes received differ from the bytes sent")

    def send(self, value: object) -> None:
        self.socket.sendall(json.dumps(value).encode() + b"\n")

    def recv(self) -> Any:
        return json.loads(self.lines.readline() or "null")


async def serve_ucxx(member: Member) -> None:
    ucxx = require("ucxx")
    ucxx.init(progress_mode=os.environ.get("UCXPY_PROGRESS_MODE", "polling"))
    if member.leads:
        accepted: asyncio.Queue[Any] = asyncio.Queue()
        listener = ucxx.create_listener(accepted.put)
        member.swap_addresses(str(listener.port).encode())
        endpoint = await accepted.get()
    else:
        endpoint = await ucxx.create_endpoint(
            "127.0.0.1", int(member.swap_addresses(b""))
        )
    for work in member.works():
        echo = echo_buffer if work["pattern"] == "Echo" else echo_frames
        await echo(member, endpoint, work)


async def echo_buffer(member: Member, endpoint: Any, work: Json) -> None:
    source, destination = member.regions(work)
    outgoing, incoming = wrap([source, destination])

    async def iteration() -> None:
        for sending in member.leads, not member.leads:
            await (endpoint.send(outgoing) if sending else endpoint.recv(incoming))

    await member.repeat(iteration)
    member.check([destination], [source])


async def echo_frames(member: Member, endpoint: Any, work: Json) -> None:
    frames = cut(member.regions(work)[0], work, "source")
    outgoing = wrap(frames)
    # With over 100 frames, ucxx 0.52 can fail a receive that is posted after they begin to arrive.
    incoming = asyncio.create_task(endpoint.recv_multi())

    async def iteration() -> None:
        nonlocal incoming
        if member.leads:
            await endpoint.send_multi(outgoing)
        await incoming
        incoming = asyncio.create_task(endpoint.recv_multi())
        await asyncio.sleep(0)
        if not member.leads:
            await endpoint.send_multi(outgoing)

    await asyncio.sleep(0)
    await member.repeat(iteration)
    await endpoint.send_multi(outgoing)
    member.check(await incoming, frames)


def wrap(arrays: list[Any]) -> list[Any]:
    """Does once what ucxx would do in every call, as its own benchmark does."""
    return [require("ucxx._lib.arr").Array(array) for array in arrays]


async def serve_nixl(member: Member) -> None:
    agent = require("nixl").nixl_agent("leader" if member.leads else "follower")
    other = agent.add_remote_agent(member.swap_addresses(agent.get_agent_metadata()))
    cache = None
    for work in member.works():
        cache = cache or NixlCache(member, agent, other.decode(), work["region"])
        await cache.run(work)


class NixlCache:
    """A registered cache on each side, for gets and puts. It lasts as long as the process."""

    def __init__(self, member: Member, agent: Any, other: str, size: int) -> None:
        self.member, self.agent, self.other = member, agent, other
        self.kind = "VRAM" if member.role["gpu"] else "DRAM"
        self.memory = member.arrays.empty(size, dtype="u1")
        self.ours = member.address(self.memory)
        agent.register_memory([(self.ours, size, 0, "")], self.kind)
        self.theirs = swap_regions(agent, other, self.ours)

    async def run(self, work: Json) -> None:
        member = self.member
        is_source = member.leads == (work["pattern"] == "Put")
        pattern, blank = member.regions(work)
        self.memory[:] = pattern if is_source else blank
        member.synchronize()
        await (self.initiate(work) if member.leads else self.wait())
        if not is_source:
            pieces = work["pieces"]
            some = {"pieces": pieces[:: -(len(pieces) // 15 + 1)]}
            received = cut(self.memory, some, "destination")
            member.check(received, cut(pattern, some, "source"))

    async def initiate(self, work: Json) -> None:
        """Each request names its pages by their indices in lists of all the pages."""
        agent, numpy, size = self.agent, require("numpy"), work["size"]

        def all_pages(side: str, start: int) -> Any:
            rows = numpy.zeros((work["region"] // size, 3), dtype="u8")
            rows[:, 0] = numpy.arange(start, start + work["region"], size)
            rows[:, 1] = size
            return agent.prep_xfer_dlist(side, agent.get_xfer_descs(rows, self.kind))

        def indices(end: str) -> Any:
            starts = [piece[end]["start"] // size for piece in work["pieces"]]
            return numpy.array(starts, dtype="i4")

        local = all_pages("NIXL_INIT_AGENT", self.ours)
        remote = all_pages(self.other, self.theirs)
        source, destination = indices("source"), indices("destination")
        arguments = (
            ("WRITE", local, source, remote, destination)
            if work["pattern"] == "Put"
            else ("READ", local, destination, remote, source)
        )

        async def iteration() -> None:
            request = agent.make_prepped_xfer(*arguments, skip_desc_merge=True)
            transfer(agent, request)
            request.release()

        await self.member.repeat(iteration)
        local.release()
        remote.release()

    async def wait(self) -> None:
        """Keeps polling, since on some paths UCX needs the owner to answer."""

        async def iteration() -> None:
            pass

        await self.member.repeat(iteration, self.agent.get_new_notifs)


def swap_regions(agent: Any, other: str, start: int) -> int:
    """Tells each agent what the other has registered, and gives the other's `start`."""
    agent.send_notif(other, start.to_bytes(8, "little") + agent.get_agent_metadata())
    theirs = notice(agent, other)
    agent.add_remote_agent(theirs[8:])
    return int.from_bytes(theirs[:8], "little")


def notice(agent: Any, other: str) -> bytes:
    while not (notices := agent.get_new_notifs()):
        pass
    return bytes(notices[other][0])


def transfer(agent: Any, request: Any) -> None:
    state = agent.transfer(request)
    while state == "PROC":
        state = agent.check_xfer_state(request)
    if state != "DONE":
        raise OSError("NIXL's transfer failed")


def cut(region: Any, work: Json, end: str) -> list[Any]:
    return [region[piece[end]["start"] : piece[end]["end"]] for piece in work["pieces"]]


def require(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        print(f"this Python has no {error.name}; install it, or give --python")
        sys.exit(ABSENT)


if __name__ == "__main__":
    role = json.loads(sys.argv[1])
    asyncio.run((serve_nixl if role["peer"] == "Nixl" else serve_ucxx)(Member(role)))
