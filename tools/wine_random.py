"""Writes a bcryptprimitives.dll for `test-on windows`. Wine 8 has none, and every wheel made with Rust needs it.

It holds no code: its one export, ProcessPrng, forwards to the older function that fills a buffer with random bytes.
"""

import struct
import sys
from pathlib import Path

PAGE, SECTOR = 0x1000, 0x200  # the one section starts at the first of these in memory, and at the second on disk


def exports() -> bytes:
    """Return a directory of 40 bytes, its three tables of one entry each, and their strings."""
    strings = [b"bcryptprimitives.dll", b"ProcessPrng", b"advapi32.SystemFunction036"]
    library, name, target = (PAGE + 50 + 32 * number for number in range(3))
    directory = struct.pack("<12x7I", library, 1, 1, 1, PAGE + 40, PAGE + 44, PAGE + 48)
    return directory + struct.pack("<IIH", target, name, 0) + b"".join(text.ljust(32, b"\0") for text in strings)


def library(section: bytes) -> bytes:
    """Return a 64-bit DLL, in the Portable Executable format, whose only section is its exports."""
    stub = struct.pack("<2s58xI", b"MZ", 64)
    header = struct.pack("<4sHH12xHH", b"PE", 0x8664, 1, 240, 0x2022)
    layout = struct.pack("<H22xQIIH6xH6xII4xH38xI", 0x20B, 0x1_8000_0000, PAGE, SECTOR, 6, 6, 2 * PAGE, SECTOR, 3, 16)
    directories = struct.pack("<II120x", PAGE, len(section))
    table = struct.pack("<8s4I12xI", b".edata", len(section), PAGE, SECTOR, SECTOR, 0x4000_0040)
    return (stub + header + layout + directories + table).ljust(SECTOR, b"\0") + section.ljust(SECTOR, b"\0")


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(library(exports()))
