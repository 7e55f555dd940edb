"""Runs each shell command that it is sent, so that the command's connections are a service's."""

import json
import socketserver
import subprocess
import sys


class Runner(socketserver.StreamRequestHandler):
    def handle(self):
        if command := self.rfile.readline().decode():
            done = subprocess.run(command, shell=True, capture_output=True, text=True)
            self.wfile.write(json.dumps([done.returncode, done.stdout]).encode() + b"\n")


socketserver.TCPServer(("127.0.0.1", int(sys.argv[1])), Runner).serve_forever()
