"""Reads from a compiled program how many bytes one device hands to collective operations."""

import math
import re
from collections import Counter

_COLLECTIVE = re.compile(
    r"= (.*?) (collective-permute|all-reduce|all-gather|all-to-all|reduce-scatter)\("
)


def traffic(hlo: str) -> Counter[str]:
    """The bytes of each kind of collective in one run, with loops counted at each turn."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S))

    def total(name: str) -> Counter[str]:
        sums = Counter[str]()
        for line in bodies[name].splitlines():
            if found := _COLLECTIVE.search(line):
                sums[found[2]] += _bytes(found[1])
                continue
            for callee in set(re.findall(r"%[\w.-]+", line)) & bodies.keys():
                for kind, size in total(callee).items():
                    sums[kind] += size * _turns(line)
        return sums

    return total(re.findall(r"^ENTRY (%\S+)", hlo, re.M)[0])


def _turns(line: str) -> int:
    if " while(" not in line:
        return 1
    if found := re.search(r'"known_trip_count":\{"n":"(\d+)"', line):
        return int(found[1])
    raise ValueError(f"A loop of unknown length holds a collective: {line:.200}")


def _bytes(shapes: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
        for bits, shape in arrays
    )
