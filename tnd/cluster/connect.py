"""Starts or joins the cluster that a command or a pipeline asks for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask

from tnd.budget import parse_memory
from tnd.cluster.checks import check_installation, wait_for_workers
from tnd.cluster.local import local_client
from tnd.cluster.managed import managed_client
from tnd.cluster.resources import active_client
from tnd.cluster.watch import cluster_timeout, watching
from tnd.errors import ClusterError, InputError
from tnd.options.cluster import ClusterOptions

CONNECT_SECONDS = 10


@contextmanager
def connect(options: ClusterOptions) -> Iterator[Any]:
    """Inside this block, fits run where `options` say; if they say nothing, on any active client.

    It gives the client whose workers may be on other machines, if there is one.
    """
    profile = options.profile()
    with ExitStack() as stack:
        # A client that fails to connect, or is lost, stays on as dask's scheduler and breaks all later work.
        stack.enter_context(dask.config.set(scheduler=dask.config.get("scheduler", None)))
        if (memory := profile.memory if profile else options.memory) is not None:
            stack.enter_context(dask.config.set({"tnd.memory": parse_memory(memory)}))
        client = None
        if profile and profile.type == "local":
            stack.enter_context(local_client(profile.workers, adapt=profile.adapt))
        elif profile:
            client = stack.enter_context(managed_client(profile))
            stack.enter_context(watching(client, profile.wait))
        elif options.is_address:
            client = stack.enter_context(join(options.cluster))
            stack.enter_context(watching(client, cluster_timeout()))
        elif options.model_fields_set - {"memory"} or (client := active_client()) is None:
            stack.enter_context(dask.config.set(scheduler="threads", num_workers=options.workers))
        if client is not None:
            wait_for_workers(client, cluster_timeout())
            check_installation(client)
        yield client


def join(address: str, **options: Any) -> Any:
    from distributed import Client

    class ClientWithTimeout(Client):
        def start(self, **settings: Any) -> None:
            # dask's own timeout covers the connection, and not the wait for a first answer.
            try:
                super().start(**settings, callback_timeout=1.1 * CONNECT_SECONDS)
            except Exception:
                self.close()  # left to the garbage collector, this can deadlock the start of another client
                raise

        def __exit__(self, *error: Any) -> None:
            # Closing can race with dask's own handling of a lost scheduler, and would hide the real error.
            with suppress(RuntimeError):
                super().__exit__(*error)

    try:
        return ClientWithTimeout(address, timeout=CONNECT_SECONDS, **options)
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot use {address!r} as a scheduler's address: {error}") from error
    except Exception as error:  # what answers may be no scheduler, and then dask raises anything
        raise ClusterError(
            f"no dask scheduler answered at {address} in {CONNECT_SECONDS:g} s: {error.__cause__ or error}"
        ) from error
