import pytest

from shardctl import InvalidRequestError
from shardctl.shared.byte_sizes import parse_bytes
from shardctl.shared.net.address import Address


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [("box", "box", 7700), (" tcp://a.b-c:81 ", "a.b-c", 81), ("[::1]:9", "::1", 9), ("127.0.0.1:1", "127.0.0.1", 1)],
)
def test_addresses(text, host, port):
    assert Address.parse(text) == Address(host, port) == Address.parse(str(Address(host, port)))


@pytest.mark.parametrize("text", ["", ":7700", "box:", "box:0", "box:65535", "box:x", "http://box", "a b"])
def test_what_is_no_address(text):
    with pytest.raises(InvalidRequestError, match="not a broker's address"):
        Address.parse(text)


def test_sizes():
    sizes = [parse_bytes(text) for text in ("8GB", "8g", " 1.5 GiB", "512MiB", "1000 B", ".5kb")]
    assert sizes == [8 * 10**9, 8 * 10**9, 3 * 2**29, 2**29, 1000, 500]
    for text in ("", "GB", "-1GB", "8 gigs", "1,5GB"):
        with pytest.raises(InvalidRequestError, match="not a size"):
            parse_bytes(text)
