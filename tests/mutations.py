"""Other spellings of a JSON file, and damaged copies."""

import re

_VALUES = ["null", "-1", "1e999", "NaN", '""', '"a b"', '"\\u0000"', "[]", "{}", "[[1]]", "true", "9" * 400]


def resavings(text):
    """The same content, as editors and tools leave it."""
    yield text.encode("utf-8-sig")
    yield text.replace("\n", "\r\n").encode()
    yield text.rstrip().encode()
    yield ("\n \n" + text.replace('": ', '"\t:\n  ').replace("\n", "\n\n")).encode()


def mutations(text, rng, count):
    data, tokens = text.encode(), list(re.finditer(r'"[^"]*"|[\d.]+', text))
    for _ in range(count // 4):
        at, token = rng.integers(len(data)), tokens[rng.integers(len(tokens))]
        yield data[:at]
        yield data[:at] + rng.bytes(1) + data[at + 1 :]
        for value in rng.choice(_VALUES, 2):
            yield (text[: token.start()] + value + text[token.end() :]).encode()
