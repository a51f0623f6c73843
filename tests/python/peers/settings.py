"""The other side of settings.rs: what Python makes of the same settings."""

import itertools

SWITCHES = ["tcp", "nvlink", "infiniband", "rdmacm", "cuda-copy"]


async def transports(peer):
    import dask
    from distributed_ucxx.config import setup_config
    from distributed_ucxx.ucxx import _prepare_ucx_config

    setup_config()
    for values in itertools.product([False, True], repeat=len(SWITCHES)):
        switches = dict(zip(SWITCHES, values, strict=True))
        with dask.config.set({f"distributed-ucxx.{k}": v for k, v in switches.items()}):
            options, _ = _prepare_ucx_config()
        on = ",".join(name for name, value in switches.items() if value)
        peer.tell(
            f"{on};{options.get('TLS', '')};{options.get('SOCKADDR_TLS_PRIORITY', '')}"
        )


async def default_address(peer):
    import ucxx

    try:
        peer.tell(ucxx.get_address())
    except (OSError, RuntimeError):
        peer.tell("none")


async def both_schemes(peer):
    from distributed.comm import listen

    listeners = [
        await listen(f"{scheme}://127.0.0.1:0", peer.hand_over)
        for scheme in ["ucx", "ucxx"]
    ]
    comms = []
    for listener in listeners:
        peer.tell(listener.contact_address)
        comms.append(await peer.accepted.get())
        await comms[-1].write(listener.prefix)
    return listeners, comms
