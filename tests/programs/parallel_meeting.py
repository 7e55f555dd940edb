"""parallel_meeting.py PORT: `meet` is answered only once two are waiting. It counts its lines."""

import socketserver
import sys
import threading

both = threading.Barrier(2)
heard = []


class Lines(socketserver.StreamRequestHandler):
    def handle(self):
        if line := self.rfile.readline().decode().strip():
            heard.append(line)
            if line.startswith("meet"):
                both.wait()
            if line == "hang":
                threading.Event().wait()
            self.wfile.write((",".join(heard[:-1]) if line == "heard" else line).encode() + b"\n")


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True


Server(("127.0.0.1", int(sys.argv[1])), Lines).serve_forever()
