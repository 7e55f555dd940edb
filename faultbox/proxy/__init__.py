"""The one listener and relay that every protocol uses."""
