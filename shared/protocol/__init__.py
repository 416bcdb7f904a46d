"""What crosses the wire: messages, their contents and their encoding. docs/protocol.md is its manual."""
