"""Names the functions behind the code addresses of a live process."""

from faultbox.linux.symbols.space import AddressSpace

__all__ = ["AddressSpace"]
