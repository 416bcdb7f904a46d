"""HTTP in front of a broker: an ordinary client, in a process of its own. docs/api.md is its manual."""
