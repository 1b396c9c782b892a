"""Loads a kernel's x86-64 ELF object file without LLVM, so that a warm start on Linux does not import it.

A kernel is one function and its constants. The file already has those sections at aligned offsets, so a copy
of it is executable once the function's references to them are resolved.
"""

import ctypes
import mmap
import struct
import sys
from typing import NamedTuple

_MAGIC, _X86_64 = b"\x7fELF\x02\x01", 62  # 64 bits, little-endian
_HEADER = struct.Struct("<18xH20xQ12xH")  # the machine, and the section table's offset and length
_SECTION = struct.Struct("<4xIQ8xQQ4xIQ8x")
_SYMBOL = struct.Struct("<4xBxHQ8x")  # the binding and type, the section, and the offset in it
_RELOCATION = struct.Struct("<QIIq")  # the offset, the type, the symbol and the addend
_SYMBOL_TABLE, _RELOCATION_TABLE = 2, 4
_WRITABLE = 1
_GLOBAL_FUNCTION = 0x12
_PC_RELATIVE_32 = 2


class _ElfSection(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    relocated_section: int
    alignment: int


def load_elf_object(content: bytes) -> tuple[mmap.mmap, int] | None:
    """Return the executable memory and the function's address, or None if the file needs a full linker."""
    machine, table_offset, section_count = _HEADER.unpack_from(content)
    if sys.platform != "linux" or not content.startswith(_MAGIC) or machine != _X86_64:
        return None
    table = content[table_offset : table_offset + section_count * _SECTION.size]
    sections = list(map(_ElfSection._make, _SECTION.iter_unpack(table)))
    if any(x.flags & _WRITABLE or x.offset % max(1, x.alignment) for x in sections):
        return None
    tables = [(x, content[x.offset : x.offset + x.size]) for x in sections]
    symbols = [y for x, table in tables if x.type == _SYMBOL_TABLE for y in _SYMBOL.iter_unpack(table)]
    memory = mmap.mmap(-1, len(content), mmap.MAP_PRIVATE)
    memory[:] = content
    for section, table in (x for x in tables if x[0].type == _RELOCATION_TABLE):
        for offset, type, symbol_index, addend in _RELOCATION.iter_unpack(table):
            _, section_index, value = symbols[symbol_index]
            if type != _PC_RELATIVE_32 or not 0 < section_index < section_count:  # such as a library call
                return None
            offset += sections[section.relocated_section].offset
            struct.pack_into("<i", memory, offset, sections[section_index].offset + value + addend - offset)
    (entry_offset,) = (sections[index].offset + x for kind, index, x in symbols if kind == _GLOBAL_FUNCTION)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    arguments = ctypes.c_void_p(address), ctypes.c_size_t(len(memory)), mmap.PROT_READ | mmap.PROT_EXEC
    return None if ctypes.CDLL(None).mprotect(*arguments) else (memory, address + entry_offset)
