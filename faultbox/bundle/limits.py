"""The sizes that writers keep to and readers enforce."""

MIB = 1 << 20

# Files copied into spec/, besides those that the spec loaded or read.
SNAPSHOT_BYTES = 256 * MIB
SNAPSHOT_FILES = 10_000

UNPACKED_BYTES = 16 * 1024 * MIB
MEMBERS = 100_000
NAME_BYTES = 1024
NAME_DEPTH = 64
# These members, and a lock file, are parsed in memory.
DOCUMENTS = ("manifest.json", "env.json")
DOCUMENT_BYTES = 16 * MIB
# So is each event of trace.json, and each of its other values.
EVENT_BYTES = 32 * MIB
