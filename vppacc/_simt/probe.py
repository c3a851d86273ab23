"""Has NVRTC report a kernel's parameters, so that checking them needs no host compiler."""

from __future__ import annotations

import re

from vppacc._simt.build import INCLUDE
from vppacc._simt.source import file_name


def with_probe(source: str, name: str) -> tuple[str, str]:
    """The source to compile, and a name expression whose mangled form `probed_codes` reads."""
    header = (INCLUDE / "simt/signature.h").read_text(encoding="utf-8")
    expression = f"simt::probe<decltype(simt::signature_of(&{name}))>"
    return f'{header}#line 1 "{file_name(name)}"\n{source}\n', expression


def probed_codes(mangled_name: str) -> list[int]:
    """The `unsigned long long` literals among a mangled name's template arguments."""
    return [int(code) for code in re.findall(r"Ly(\d+)E", mangled_name)]
