"""Spells how a C file includes a binary file: through the assembler, or from a copy of it as a string literal."""

from __future__ import annotations

import numpy as np

from onnx_strata.c.text import string_literal

_ROW_BYTES = 1000
"""Escaped, they fit the 4,095 characters that C promises for a line."""

# The assembler's name is given in full, since Apple and 32-bit Windows would add an underscore to that of C.
# For WebAssembly it stays local, since LLVM's link-time optimiser takes a global one for a function.
_ASSEMBLED = r"""#ifdef STRATA_WEIGHTS_FOLDER
#define STRATA_INCBIN ".incbin \"" STRATA_WEIGHTS_FOLDER "/" {file} "\"\n"
#else
#define STRATA_INCBIN ".incbin \"" {file} "\"\n"
#endif
#if defined(__APPLE__)
#ifndef {section}
#define {section} "__DATA,__const"
#endif
__asm__(".section " {section} "\n.balign 64\n.private_extern {symbol}\n{symbol}:\n"
        STRATA_INCBIN ".text");
#elif defined(_WIN32) || defined(__CYGWIN__)
#ifndef {section}
#define {section} ".rdata"
#endif
__asm__(".section " {section} ",\"dr\"\n.balign 64\n.globl {symbol}\n{symbol}:\n"
        STRATA_INCBIN ".text");
#elif defined(__wasm__)
#ifndef {section}
#define {section} ".rodata.{symbol}"
#endif
__asm__(".section " {section} ",\"\",@\n.balign 64\n{symbol}:\n"
        STRATA_INCBIN ".size {symbol}, {size}\n.text");
#else
#ifndef {section}
#define {section} ".rodata"
#endif
__asm__(".pushsection " {section} ",\"a\"\n.balign 64\n.globl {symbol}\n.hidden {symbol}\n{symbol}:\n"
        STRATA_INCBIN ".popsection");
#endif
#undef STRATA_INCBIN
#if defined(_WIN32) || defined(__CYGWIN__)
extern const unsigned char {symbol}[] __asm__("{symbol}");
#else
extern const unsigned char {symbol}[] __asm__("{symbol}") __attribute__((visibility("hidden")));
#endif"""

_COPY_IF_THERE = """\
/* Under -flto the assembler runs in the linker's folder, without -I. So the weights' copy as text comes first. */
#if defined(__has_include) && !defined(STRATA_WEIGHTS_FOLDER)
#if __has_include("{copy}")
#define {found}
#endif
#endif
#ifdef {found}
__extension__ static const unsigned char {symbol}[] __attribute__((aligned(64))) STRATA_WEIGHTS =
#include "{copy}"
    ;
#else"""


def spell_assembled(symbol: str, file: str, size: int, section: str) -> list[str]:
    """Defines an array of the file's bytes. `section` is the macro that may name a section for it."""
    for_assembler = string_literal(file.encode())[1:-1]
    name = string_literal(for_assembler.encode())
    return _ASSEMBLED.format(symbol=symbol, file=name, size=size, section=section).splitlines()


def spell_preferring(copy: str, symbol: str, assembled: list[str]) -> list[str]:
    """Defines the array from the file `copy` where the preprocessor finds that, and otherwise as `assembled` does."""
    lines = _COPY_IF_THERE.format(copy=copy, symbol=symbol, found=f"{symbol.upper()}_AS_TEXT").splitlines()
    return [*lines, *assembled, "#endif"]


def as_text(binary: bytearray) -> bytes:
    """The bytes as one string literal, in rows."""
    escapes = np.array([string_literal(bytes([byte]))[1:-1] for byte in range(256)], "S4")
    data = np.frombuffer(binary, np.uint8)
    rows = (escapes[data[start : start + _ROW_BYTES]] for start in range(0, len(data), _ROW_BYTES))
    return b"".join(b'"%s"\n' % row.tobytes().translate(None, b"\0") for row in rows)
