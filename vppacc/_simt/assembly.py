"""Makes an x86-64 processor divide integers, and convert floats, as a GPU does.

C++ has no way to redefine `/` or a cast for built-in types. So the instructions are replaced in
the compiler's output, by the macros in `include/simt/x86.s`. An Arm processor needs no such help:
its division does not trap, and its conversions saturate.
"""

from __future__ import annotations

import re
from functools import partial

_DIVISION = re.compile(r"^\t(i?div)([bwlq])\t([^#\n]+)", re.MULTILINE)
_WIDE_DIVISION = re.compile(r"^\t(?:call|jmp)q?\t\*?__u?(?:div|mod|divmod)ti[34]\b", re.MULTILINE)
_CONVERSION = re.compile(r"^\t((v?)cvtts([sd])2si)[lq]?\t([^#\n]+), (%\w+)", re.MULTILINE)
_VECTOR_CONVERSION = re.compile(
    r"^\tvcvttp([sd])2([dq]q)([xy]?)\t([^#{\n]+), (%\w+)$", re.MULTILINE
)
_ANY_VECTOR_CONVERSION = re.compile(r"^\tv?cvttp[sd]2[dq]q", re.MULTILINE)
_QUOTIENT_AND_REMAINDER = {"b": "%al, %ah", "w": "%ax, %dx", "l": "%eax, %edx", "q": "%rax, %rdx"}


def with_safe_divisions(assembly: str) -> str:
    assembly = _DIVISION.sub(_divide, assembly)
    return _WIDE_DIVISION.sub(r"\tsimt_spare_wide_division\n\g<0>", assembly)


def with_saturating_conversions(assembly: str) -> str:
    """Covers the conversions to signed integers, but for rare ones of vectors."""
    widest = max(re.findall(r"%([xyz]mm)", assembly), default="xmm")  # their names sort by width
    assembly = _VECTOR_CONVERSION.sub(partial(_convert_vector, widest), assembly)
    return _CONVERSION.sub(_convert, assembly)


def uses_intrinsics(assembly: str) -> bool:
    """Whether the source includes x86-64's intrinsics: see `include/simt/epilogue.h`."""
    return "simt_keep_conversions" in assembly


def has_rare_conversions(assembly: str) -> bool:
    """Whether `with_saturating_conversions` would leave any as they are."""
    return len(_ANY_VECTOR_CONVERSION.findall(assembly)) > len(_VECTOR_CONVERSION.findall(assembly))


def _divide(found: re.Match[str]) -> str:
    instruction, size, divisor = found.groups()
    return f'\tsimt_divide {instruction}, {size}, "{divisor}", {_QUOTIENT_AND_REMAINDER[size]}'


def _convert(found: re.Match[str]) -> str:
    instruction, avx, precision, source, target = found.groups()
    width, trial = (32, "%ecx") if re.fullmatch(r"%(e..|r\d+d)", target) else (64, "%rcx")
    move, bits = ("movd", "%ecx") if precision == "s" else ("movq", "%rcx")
    load = avx + move if source.startswith("%xmm") else "mov"
    saturate = f".Lsimt_{precision}_to_{width}"
    arguments = instruction, f'"{source}"', target, trial, load, bits, saturate
    return f"\tsimt_convert {', '.join(arguments)}"


def _convert_vector(widest: str, found: re.Match[str]) -> str:
    precision, result, suffix, source, target = found.groups()
    macro = f"simt_convert_{precision}"
    if result == "qq":
        kind = target[1:4]
        macro = f"simt_convert_to_64 {'vcvtps2pd' if precision == 's' else 'vmovupd'},"
    elif source.startswith("%"):
        kind = source[1:4]
    else:  # doubles in memory fill the widest register, unless a suffix names another
        kind = target[1:4] if precision == "s" else f"{suffix or 'z'}mm"
    number = next(n for n in range(3) if str(n) not in (source[4:], target[4:]))
    whole = max(kind, widest)
    return f'\t{macro} "{source}", {target}, %{kind}{number}, %{whole}{number}'
