"""What NVRTC gets besides a kernel's source: standard headers, and a probe of its parameters.

The probe makes NVRTC report the parameters, so that checking them needs no host compiler.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from vppacc._simt import cache
from vppacc._simt.build import INCLUDE
from vppacc._simt.source import NVRTC_INCLUDE, file_name, macros_of


def for_nvrtc(source: str, name: str, options: Sequence[str]) -> tuple[str, tuple[str, ...], str]:
    """The source and options to compile, and a name expression for `probed_codes`."""
    macros = list(macros_of(options))
    lines = [
        *(f"#undef {macro}" for macro, _ in macros),  # one such as T would break the preamble
        _preamble(),
        *(directive for _, directive in macros),
        f'#line 1 "{file_name(name)}"',
        source,
    ]
    probe = f"simt::probe<decltype(simt::signature_of(&{name}))>"
    return "\n".join(lines) + "\n", (*options, f"-I{NVRTC_INCLUDE}"), probe


def probed_codes(mangled_name: str) -> list[int]:
    """The `unsigned long long` literals among a mangled name's template arguments."""
    return [int(code) for code in re.findall(r"Ly(\d+)E", mangled_name)]


@functools.cache
def _preamble() -> str:
    # CuPy's cache would not notice a change in our headers, so the source names their version.
    version = cache.digest(*(header.read_bytes() for header in sorted(NVRTC_INCLUDE.iterdir())))
    return f"// {version}\n" + (INCLUDE / "simt/signature.h").read_text(encoding="utf-8")
