"""The places where replays run: a folder on this machine, or a container."""
