"""Connections to the broker: addresses, sockets, keys, heartbeats and discovery."""
