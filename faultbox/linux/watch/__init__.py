"""Sees a service use clocks, entropy, the network and files, through eBPF or seccomp."""
