"""Turns CUDA C++ and NVRTC's options into what the host's compiler takes."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

_WORDS = r"(?:(?:const|volatile|__device__)\s+)*"
_DYNAMIC_SHARED = re.compile(
    rf"\b(?:extern\s+(?P<before>{_WORDS})__shared__|__shared__\s+extern)\b"
    r"(?P<type>[^;\[]*?)(?P<name>\w+)\s*\[\s*\](?P<rows>[^;]*);"
)
_STATIC_SHARED = re.compile(rf"\bstatic(\s+{_WORDS}__shared__)\b|\b(__shared__\s+)static\b")
_OPTION = re.compile(
    r"(?P<flag>-[DUI]|-include|--(?:define-macro|undefine-macro|include-path|pre-include)|--?std)"
    r"[=\s]*(?P<value>.*)",
    re.DOTALL,
)
_HOST_FLAGS = {
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--include-path": "-I",
    "--pre-include": "-include",
}


def host_files(source: str, file_name: str, exports: Mapping[str, str]) -> dict[str, str]:
    """The files of a library that offers each kernel of `exports` under its key.

    The source keeps a file and its line numbers to itself, so that errors quote it.
    """
    source = _DYNAMIC_SHARED.sub(_point_at_dynamic_shared, source)
    source = _STATIC_SHARED.sub(r"\1\2", source)
    lines = [f'#include "{file_name}"']
    lines += [f"SIMT_EXPORT({symbol}, {name})" for symbol, name in exports.items()]
    return {"launch.cpp": "\n".join(lines) + "\n", file_name: source + "\n"}


def _point_at_dynamic_shared(found: re.Match[str]) -> str:
    item = (found["before"] or "") + found["type"]
    pointer = f"static thread_local {item} (*const {found['name']}){found['rows']}"
    lost_lines = found[0].count("\n") - pointer.count("\n")
    return pointer + " = simt::DynamicShared();" + "\n" * lost_lines


def host_flags(options: Sequence[str]) -> list[str]:
    """Keep the options that change what the source means; the rest tune GPU code."""
    flags = ["-include", "simt/cuda.h"]
    remaining = iter(options)
    for option in remaining:
        if not (found := _OPTION.fullmatch(option)):
            continue
        flag = _HOST_FLAGS.get(found["flag"], found["flag"])
        value = found["value"] or next(remaining, "")
        if flag.endswith("std"):
            if value == "c++20":  # the prelude needs at least C++17
                flags.append("-std=gnu++20")
        elif flag == "-I":
            # The toolkit's own headers would clash with the prelude.
            if not os.path.exists(os.path.join(value, "cuda_runtime_api.h")):
                flags += [flag, os.path.abspath(value)]
        elif flag == "-include" and os.path.exists(value):
            flags += [flag, os.path.abspath(value)]
        else:
            flags += [flag, value]
    return flags
