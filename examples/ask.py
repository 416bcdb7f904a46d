"""Stream an answer from a running cluster.

Start one with `shardctl up`, and then: python examples/ask.py "Why is the sky blue?"
"""

import os
import sys

from shardctl import Client, ShardctlError


def main() -> None:
    question = " ".join(sys.argv[1:]) or "Why is the sky blue?"
    address = os.environ.get("SHARDCTL_BROKER", "127.0.0.1:7700")
    try:
        with Client(address, key=os.environ.get("SHARDCTL_KEY")) as client:
            client.wait_ready()
            for event in client.stream([{"role": "user", "content": question}], max_tokens=128, temperature=0):
                print(event.text, end="", flush=True)
            print()
    except ShardctlError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
