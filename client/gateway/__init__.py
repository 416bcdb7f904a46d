"""The HTTP gateway: an ordinary client of a broker, in a process of its own. docs/api.md is its manual.

`app` routes a request, and `dispatch` runs its handler. The handlers are in `dialects` and `monitoring`.
"""
