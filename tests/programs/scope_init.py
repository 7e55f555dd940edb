"""The init of a PID namespace. Takes orders on stdin, for itself or its one child."""

import ctypes
import os
import sys
import threading
import time
from pathlib import Path

CHILD = 100
LIBC = ctypes.CDLL(None)


def done():
    print("done", flush=True)


def obey(orders):
    while (words := os.read(orders, 100).split()) not in ([], [b"end"]):
        if words[0] == b"hand-over":
            LIBC.pthread_exit(None)
        os.close(os.open(words[1], os.O_CREAT))
        done()
    os._exit(0)


def take_over(orders):
    """Makes no call by which it could be recognised, until the first thread has ended."""
    LIBC.pthread_join(ctypes.c_ulong(threading.main_thread().ident), None)
    while "zombie" not in Path("/proc/self/status").read_text():
        time.sleep(0.001)
    done()
    obey(orders)


def start_child():
    # The value belongs to this namespace alone.
    Path("/proc/sys/kernel/ns_last_pid").write_text(str(CHILD - 1))
    reader, writer = os.pipe()
    if not os.fork():
        threading.Thread(target=take_over, args=[reader]).start()
        done()
        obey(reader)
    return writer


assert os.getpid() == 1
to_child = None
for line in sys.stdin:
    if line == "start\n":
        if to_child:
            os.wait()
        to_child = start_child()
    else:
        os.write(to_child, line.encode())
    if line == "end\n":
        # It stays a zombie until the next one starts.
        os.waitid(os.P_PID, CHILD, os.WEXITED | os.WNOWAIT)
        done()
