"""The Python clients, and the HTTP gateway that is built on them."""
