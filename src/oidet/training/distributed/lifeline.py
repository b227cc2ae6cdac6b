"""Noticing at once that another rank has died.

Without this, ranks would wait for the dead one until a collective times out, and at start-up that
time-out must be long enough for a node to index the dataset. So each rank keeps an idle connection
to rank 0, which the system closes when a process ends, however it ends.
"""

import atexit
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from oidet.errors import InputError
from oidet.training.distributed.launchers import Launch

START_SECONDS = 180
LEADER_SECONDS = 120
"""How long a rank that is done waits for rank 0. Were it to exit first with the code of a signal,
`srun --kill-on-bad-exit` would kill rank 0 before that has asked for the requeue."""
_HELLO, _GO, _GOODBYE = b"oidet rank ", b">", b"."


def abandon(message: str) -> NoReturn:
    """End this process now. A normal exit would wait on NCCL, and so on the ranks that are gone."""
    with suppress(OSError):
        sys.stdout.flush()
        print(f"Error: {message}", file=sys.stderr, flush=True)
    os._exit(1)


def lost(rank: object) -> str:
    return (
        f"{rank} has died, so this one stops too; look for the cause in that rank's output. "
        "The same command resumes."
    )


def follow_parent(leader: int) -> None:
    """For a rank that rank 0, the process `leader`, has started. Lightning watches the others."""

    def watch() -> None:
        while os.getppid() == leader:
            time.sleep(0.5)
        abandon(lost("Rank 0"))

    threading.Thread(target=watch, daemon=True).start()


class Lifeline:
    def __init__(self, launch: Launch) -> None:
        self.is_leader, self.leaving = launch.rank == 0, False
        self.peers = _gather(launch) if self.is_leader else {0: _report(launch)}
        self.watchers = [
            threading.Thread(target=self._watch, args=peer, daemon=True)
            for peer in self.peers.items()
        ]
        for watcher in self.watchers:
            watcher.start()
        os.register_at_fork(after_in_child=self._let_go)
        atexit.register(self.leave)

    def leave(self) -> None:
        """Say that this rank's end is no accident."""
        if not self.leaving:
            self.leaving = True
            for peer in self.peers.values():
                with suppress(OSError):
                    peer.sendall(_GOODBYE)
            if not self.is_leader:
                self.watchers[0].join(LEADER_SECONDS)

    def _let_go(self) -> None:
        """A loader worker that kept its copies open would hide its rank's death."""
        for peer in self.peers.values():
            peer.close()

    def _watch(self, rank: int, peer: socket.socket) -> None:
        peer.settimeout(None)
        with suppress(OSError):
            if peer.recv(1) == _GOODBYE:
                return
        if not self.leaving:
            abandon(lost(f"Rank {rank}"))


_held: list[Lifeline] = []
"""The process's one lifeline, once there is one. It serves all the jobs of a sweep."""


def hold(launch: Launch | None) -> None:
    """Wait for the launch's other ranks, and watch them from now on. torchrun does so itself."""
    if launch and launch.ranks > 1 and launch.launcher != "torchrun" and not _held:
        _held.append(Lifeline(launch))


def is_held() -> bool:
    return bool(_held)


def leave() -> None:
    for line in _held:
        line.leave()


def _gather(launch: Launch) -> dict[int, socket.socket]:
    """This borrows the port on which the process group forms afterwards."""
    (host, port), deadline = launch.address, time.monotonic() + START_SECONDS
    peers: dict[int, socket.socket] = {}
    alone = host.startswith("127.") or host == "localhost"
    try:
        server = socket.create_server((host if alone else "", port), backlog=launch.ranks)
    except OSError as error:
        raise InputError(f"Port {port} cannot be used ({error}). Set MASTER_PORT.") from None
    with server:
        while missing := sorted(set(range(1, launch.ranks)) - set(peers)):
            if time.monotonic() > deadline:
                raise InputError(
                    f"After {START_SECONDS} s, rank {missing[0]} and {len(missing) - 1} more have "
                    f"not reached {host}:{port}. Look for the cause in their output."
                )
            server.settimeout(1)
            with suppress(OSError, ValueError):  # nobody yet, or a stranger such as a port scan
                peer, _ = server.accept()
                peer.settimeout(5)
                peers[int(peer.recv(64).removeprefix(_HELLO))] = peer
    for peer in peers.values():
        with suppress(OSError):  # its watcher reports that
            peer.sendall(_GO)
    return peers


def _report(launch: Launch) -> socket.socket:
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            peer = socket.create_connection(launch.address, START_SECONDS)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                where = "{}:{}".format(*launch.address)
                raise InputError(f"Rank 0 has not answered at {where} ({error}).") from None
            time.sleep(0.2)
    with suppress(OSError):
        peer.sendall(b"%s%d" % (_HELLO, launch.rank))
        if peer.recv(1) == _GO:
            return peer
    raise InputError(lost("Rank 0"))
