"""Faultbox's end of the socket to one shim."""

import concurrent.futures
import contextlib
import errno
import os
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from faultbox.linux import syscalls, wire
from faultbox.linux.carrier import Decider, Question
from faultbox.linux.procfs import ProcFS
from faultbox.model.calls import Call, TableEntry
from faultbox.model.errors import FaultboxError, InjectionError, LaunchError

REPLY_TIMEOUT = 15.0
_HEARTBEAT = 0.1
_RECEIVE_SIZE = 40 * 1024
_ONE_DESCRIPTOR = socket.CMSG_LEN(4)
_CLOEXEC = int(socket.MSG_CMSG_CLOEXEC)
_NO_WAIT = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def shim_path() -> Path:
    path = Path(__file__).with_name("faultbox-shim")
    if not os.access(path, os.X_OK):
        raise LaunchError(
            f"Faultbox's shim is missing or cannot be executed: {path}",
            "Install Faultbox again with pip, or run `make` in its checkout.",
        )
    return path


class Hello(NamedTuple):
    proc: ProcFS
    pid: int
    # What a wrapping shim can fault.
    filtered: frozenset[str]


class ShimFailure(NamedTuple):
    attempt: str
    errno: int

    def __str__(self) -> str:
        return f"cannot {self.attempt}: {os.strerror(self.errno)}"


class ShimLink:
    """A `Carrier`. One thread reads the socket and runs the decider, without an event loop."""

    def __init__(
        self, channel: socket.socket, service: str, on_break: Callable[[FaultboxError], None]
    ) -> None:
        self.hello: Future[Hello] = Future()
        self.child_pid: Future[int] = Future()
        # The service's wait status.
        self.exited: Future[int] = Future()
        # Done once nothing more will come from the shim.
        self.lost: Future[None] = Future()
        self.failure: ShimFailure | None = None
        # Set before a table is sent.
        self.decider: Decider | None = None
        self._channel = channel
        self._service = service
        self._on_break = on_break
        self._closing = False
        self._can_check = False
        self._broken: FaultboxError | None = None
        self._requesting = threading.Lock()
        self._replies: deque[tuple[bytes, Future[tuple[bytes, int | None]]]] = deque()
        self._backlog = ThreadPoolExecutor(1, "shim-backlog")
        self._reader: threading.Thread | None = None

    def listen(self) -> None:
        self._reader = threading.Thread(target=self._read, name="shim", daemon=True)
        self._reader.start()

    def keep_alive(self) -> None:
        """A shim whose service is not ours drops a run that falls silent."""

        def beat() -> None:
            while not concurrent.futures.wait([self.lost], _HEARTBEAT).done:
                self._send(wire.TYPE.pack(wire.PING))

        threading.Thread(target=beat, name="heartbeat", daemon=True).start()

    @property
    def proc(self) -> ProcFS:
        return self.hello.result().proc

    def launch(
        self, seccomp_filter: bytes, identity: wire.Identity | None, output: Sequence[int] = ()
    ) -> None:
        """`output` is the service's stdout and stderr, if they are not to be the shim's."""
        with contextlib.suppress(OSError):
            socket.send_fds(self._channel, [wire.launch(seccomp_filter, identity)], output)

    def expect_relaunch(self) -> None:
        """Once the service has exited."""
        self.child_pid, self.exited, self.failure = Future(), Future(), None

    def processes(self) -> list[int]:
        proc, pid, _ = self.hello.result()
        return proc.descendants(pid)

    def set_table(self, entries: Sequence[TableEntry], spared: Sequence[bytes]) -> dict[str, int]:
        return wire.call_counts(self._request(wire.table(entries, spared))[0])

    def sync(self) -> dict[str, int]:
        return wire.call_counts(self._request(wire.TYPE.pack(wire.SYNC))[0])

    def new_socket(self, family: int, type: int) -> socket.socket:
        """A socket in the shim's network namespace."""
        try:
            reply, descriptor = self._request(wire.NUMBER.pack(wire.SOCKET, family | type << 16))
        except InjectionError as error:
            raise OSError(errno.ENETDOWN, error.message) from error
        if descriptor is None:
            number = wire.NUMBER.unpack(reply)[1]
            raise OSError(number, os.strerror(number))
        return socket.socket(fileno=descriptor)

    def is_waiting(self, question_id: int) -> bool:
        if not self._can_check:
            return True
        try:
            reply, _ = self._request(wire.CHECK_BODY.pack(wire.CHECK, question_id))
        except InjectionError:
            return False
        return bool(wire.NUMBER.unpack(reply)[1])

    def proceed(self, question_id: int, hide_vdso_from: int = 0) -> None:
        self._send(wire.ANSWER_BODY.pack(wire.ANSWER, 0, question_id, 0, True, hide_vdso_from))

    def answer(self, question_id: int, error: int, value: int = 0) -> None:
        self._send(wire.ANSWER_BODY.pack(wire.ANSWER, error, question_id, value, False, 0))

    def signal(self, number: int) -> None:
        """Sends a signal to the service's whole tree."""
        self._send(wire.NUMBER.pack(wire.SIGNAL, number))

    def close(self) -> None:
        """Hangs up, at which the shim kills what it launched. Reads on until the shim is gone."""
        self._closing = True
        for direction, patience in ((socket.SHUT_WR, 5.0), (socket.SHUT_RDWR, None)):
            with contextlib.suppress(OSError):
                self._channel.shutdown(direction)
            if self._reader:
                self._reader.join(patience)
        self._backlog.shutdown()
        self._channel.close()
        if self.hello.done() and not self.hello.exception():
            self.proc.close()

    def _send(self, message: bytes) -> None:
        # The reader must never block here: the shim may be waiting for it to read.
        try:
            self._channel.send(message, _NO_WAIT)
        except BlockingIOError:
            with contextlib.suppress(RuntimeError):
                self._backlog.submit(self._channel.send, message, socket.MSG_NOSIGNAL)
        except OSError:
            pass  # The reader sees the same hang-up, and reports it.

    def _request(self, message: bytes) -> tuple[bytes, int | None]:
        reply: Future[tuple[bytes, int | None]] = Future()
        with self._requesting:
            if self._broken:
                raise self._broken
            self._replies.append((message, reply))
            self._send(message)
        try:
            return reply.result(REPLY_TIMEOUT)
        except TimeoutError:
            raise self._break(f"has not answered for {REPLY_TIMEOUT:g} s") from None

    def _read(self) -> None:
        receive, names = self._channel.recvmsg, syscalls.names()
        unpack_ask, ask_size = wire.ASK_HEAD.unpack_from, wire.ASK_HEAD.size
        # Ours to close, until it is handed on.
        descriptor = None
        try:
            while True:
                try:
                    message, attached, _, _ = receive(_RECEIVE_SIZE, _ONE_DESCRIPTOR, _CLOEXEC)
                except ConnectionResetError:
                    # The shim left a message of ours unread. Its own last ones are still to come.
                    continue
                descriptor = struct.unpack("i", attached[0][2])[0] if attached else None
                if not message:
                    break
                if message[0] != wire.ASK:
                    self._handle(message, descriptor)
                    descriptor = None
                    continue
                thread, question_id, instruction, *args, number, unreadable = unpack_ask(message)
                first, second, _ = message[ask_size:].split(b"\0")
                call = Call(names[number], thread, (first, second) if second else (first,))
                assert self.decider
                question = Question(question_id, call, args, instruction, unreadable, descriptor)
                descriptor = None
                self.decider.asked(question)
        except Exception as error:
            self._break(f"could not be followed: {error!r}").__cause__ = error
        if descriptor is not None:
            os.close(descriptor)
        self._break(f"stopped: {self.failure}" if self.failure else "died or hung up")

    def _handle(self, message: bytes, descriptor: int | None) -> None:
        match wire.TYPE.unpack_from(message)[0]:
            case kind if descriptor is not None and kind not in (wire.HELLO, wire.OPENED):
                raise ValueError(f"message {kind} came with a descriptor")
            case wire.REPORTS if self.decider:
                for report in wire.reports(message):
                    self.decider.reported(report)
            case wire.SYNCED | wire.OPENED | wire.CHECKED:
                with self._requesting:
                    wire.check_reply(self._replies[0][0], message, descriptor is not None)
                    self._replies.popleft()[1].set_result((message, descriptor))
            case wire.HELLO if descriptor is not None:
                version, pid, bitmap = wire.HELLO_BODY.unpack_from(message)
                if not wire.FIRST_VERSION <= version <= wire.VERSION:
                    raise ValueError("it comes from another version of Faultbox")
                self._can_check = version > wire.FIRST_VERSION
                self.hello.set_result(
                    Hello(ProcFS(descriptor), pid, wire.filtered_syscalls(bitmap))
                )
            case wire.STARTED:
                self.child_pid.set_result(wire.NUMBER.unpack(message)[1])
            case wire.EXITED:
                self.exited.set_result(wire.NUMBER.unpack(message)[1])
            case wire.FAILED:
                attempt = message[wire.NUMBER.size :].decode(errors="replace")
                self.failure = ShimFailure(attempt, wire.NUMBER.unpack_from(message)[1])
            case unknown:
                raise ValueError(f"unknown message {unknown}")

    def _break(self, what_happened: str) -> FaultboxError:
        error = InjectionError(
            f'the shim that supervises "{self._service}" {what_happened}',
            "Faults could no longer be injected. `faultbox doctor` checks this machine.",
        )
        with self._requesting:
            if self._broken:
                return self._broken
            self._broken = error
            while self._replies:
                self._replies.popleft()[1].set_exception(error)
        if not self._closing:
            self._on_break(error)
        for awaited in (self.hello, self.child_pid):
            if not awaited.done():
                awaited.set_exception(error)
        self.lost.set_result(None)
        return error
