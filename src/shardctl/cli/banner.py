"""What a broker and a gateway print when they start: how to reach them."""

from shardctl.cli.options import HttpOptions
from shardctl.cli.terminal import say, stderr
from shardctl.shared.net.address import DEFAULT_ADDRESS, Address
from shardctl.shared.protocol.status import Task


def print_broker_banner(
    address: Address, key: str | None, gateway: Address | None, http: HttpOptions, task: Task = "generate"
) -> None:
    flags = []
    if str(address.for_remote_clients) != DEFAULT_ADDRESS:
        flags = ["--broker", str(address.for_remote_clients)]
    worker_command = ["shardctl", "worker", *flags]
    client_flags = flags.copy()
    if key:
        # Anything but a terminal may be a log, where the key must not go.
        worker_command += ["--key", key if stderr.file.isatty() else "CLUSTER_KEY"]
        client_flags += ["--key", "CLIENT_KEY"]
    say(f"The broker is listening on {address}.")
    say(f"  Add a worker:   {' '.join(worker_command)}")
    if task == "generate":
        say(f"  Ask something:  {' '.join(['shardctl', 'chat', *client_flags])}")
    elif task == "embed":
        say(f"  Embed a text:   {' '.join(['shardctl', 'embed', *client_flags, 'TEXT'])}")
    else:
        say("  Rerank texts:   POST /v1/rerank, or Client.rerank in Python")
    if gateway:
        print_gateway_banner(gateway, http)
    if key:
        say("`shardctl keys` on this machine shows the keys.")
    if not address.is_loopback:
        say("On the same network you can leave out --broker: the key finds this broker, unless it has --no-announce.")


def print_pair_banner(partner: str, has_model: bool) -> None:
    say(f"It is paired with the broker at {partner}, and stands by whenever that one is active.")
    if has_model:
        say("If it is, its models take the place of --model. Change them with `shardctl load` and `unload`.")


def print_gateway_banner(address: Address, http: HttpOptions) -> None:
    scheme = "https" if http.tls_cert else "http"
    say(f"  Web page, HTTP: {scheme}://{address.for_remote_clients}")
    if not address.is_loopback and not http.tls_cert:
        say(
            "HTTP is not encrypted. Add --tls-cert and --tls-key, or serve it to this machine only with "
            "--http-host 127.0.0.1.",
            "yellow",
        )
