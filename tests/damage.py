"""Seeded damage to the bytes of a file, for property tests."""

from hypothesis import strategies as st


@st.composite
def damaged(draw, content):
    """`content` with a bit flipped, cut off, or with a stretch zeroed, overwritten, lost or added."""
    at = draw(st.integers(0, len(content) - 1))
    before, rest = content[:at], content[at:]
    noise = draw(st.binary(min_size=1, max_size=16))
    return draw(
        st.sampled_from(
            [
                before + bytes([rest[0] ^ (1 << noise[0] % 8)]) + rest[1:],
                before,
                before + bytes(len(rest[:4096])) + rest[4096:],
                before + noise + rest[len(noise) :],
                before + rest[len(noise) :],
                before + noise + rest,
            ]
        )
    )
