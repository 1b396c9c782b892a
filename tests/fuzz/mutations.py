"""Mutators for numbers, bytes, protobuf messages, FlatBuffer tables and text."""

import copy
import re
import struct

import numpy as np

INTEGERS = [-(2**63), -(2**31), -9, -2, -1, -1, 0, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 17, 33, 255]
INTEGERS += [1000, 30000, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1]
FLOATS = [0.0, -0.0, -1.0, 0.5, 1.0, 2.5, 1e-30, 1e12, 3e38, -3e38, np.inf, -np.inf, np.nan]
NUMERIC_FIELDS = {"i", "f", "ints", "floats", "raw_data", "tensor_content", "dim_value", "size"}
NAMES = ["", "x", "y", "x:1", "x:-1", "y:99999999999", "^x", "x:²", "a/b", "\0", "é", '"; }\n', "%s{0}"]


def mutate_value(value, random, words=()):
    """Return another value of the same type."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return random.choice(INTEGERS if random.random() < 0.7 else [value + 1, value - 1, -value, 2 * value])
    if isinstance(value, float):
        return random.choice(FLOATS)
    if isinstance(value, str):
        return random.choice(words if words and random.random() < 0.7 else NAMES)
    if random.random() < 0.3:
        return mutate_value(value.decode(errors="replace")[:20], random, words).encode()
    return mutate_bytes(value, random)


def mutate_bytes(content, random):
    content, index = bytearray(content), random.randrange(len(content) or 1)
    word_offset = index - index % 4
    match random.randrange(8):
        case 0:
            del content[index:]
        case 1:
            del content[index : index + random.randint(1, 8)]
        case 2:
            content[index : index + 1] = random.randbytes(1)
        case 3:
            content[word_offset : word_offset + 4] = struct.pack("<f", random.choice(FLOATS))
        case 4 if len(content) >= 8:
            content[index - index % 8 : index - index % 8 + 8] = struct.pack("<q", random.choice(INTEGERS))
        case _:
            content[word_offset : word_offset + 4] = struct.pack("<q", random.choice(INTEGERS))[:4]
    return bytes(content)


def mutate_list(items, random, words=()):
    if not len(items):
        return
    index, choice = random.randrange(len(items)), random.random()
    if choice < 0.2:
        del items[index]
    elif choice < 0.25:
        del items[:]
    elif choice < 0.45 or not isinstance(items[index], int | float | str | bytes):
        items.append(copy.deepcopy(items[index]))
    else:
        items[index] = mutate_value(items[index], random, words)


def iterate_fields(message):
    for field, value in message.ListFields():
        yield message, field.name
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from iterate_fields(child)


def mutate_message(message, random, words):
    fields = list(iterate_fields(message))
    message_strings = [x for owner, name in fields if isinstance(x := getattr(owner, name), str)]
    if random.random() < 0.6:  # most other mutations are refused early
        fields = [x for x in fields if x[1] in NUMERIC_FIELDS] or fields
    owner, name = random.choice(fields or [(None, "")])
    value, words = getattr(owner, name, None), random.choice([message_strings, words])
    try:
        if value is None:
            return
        if hasattr(value, "ListFields") or random.random() < 0.1:
            owner.ClearField(name)
        elif hasattr(value, "append"):
            mutate_list(value, random, words)
        else:
            setattr(owner, name, mutate_value(value, random, words))
    except ValueError:  # the field cannot hold it
        mutate_message(message, random, words)


def _iterate_attributes(table):
    for name, value in vars(table).items():
        if value is not None:
            yield table, name
        for child in value if isinstance(value, list) else [value]:
            if hasattr(child, "Pack"):
                yield from _iterate_attributes(child)


def mutate_table(table, random):
    owner, name = random.choice(list(_iterate_attributes(table)) or [(None, "")])
    if (value := getattr(owner, name, None)) is None:
        return
    if isinstance(value, np.ndarray):
        content = mutate_bytes(value.tobytes(), random)
        setattr(owner, name, np.frombuffer(content, value.dtype, len(content) // value.itemsize))
    elif isinstance(value, list):
        mutate_list(value, random)
    else:
        setattr(owner, name, None if hasattr(value, "Pack") else mutate_value(value, random))


def mutate_text(text, random, words):
    """Mutate a number, a word or a line."""
    pattern = random.choice(
        [r"(?<![\w.])-?[\d.]+"] * 5 + [r'(?<=")\w+(?=")|(?<=\[)[a-z]\w+', r"\w+", r".*\n"]
    )
    if not (matches := list(re.finditer(pattern, text))):
        return text
    old = random.choice(matches)
    if pattern == r".*\n":
        new = random.choice(["", 2 * old[0], random.choice(matches)[0]])
    elif re.fullmatch(r"-?[\d.]+", old[0]):
        is_integer = re.fullmatch(r"-?\d+", old[0]) and random.random() < 0.9
        new = str(mutate_value(int(old[0]) if is_integer else 0.0, random))
    else:
        new = mutate_value("", random, random.choice([words, [x[0] for x in matches]]))
    return text[: old.start()] + new + text[old.end() :]


def sample_rounds(random):
    return range(random.choice([1, 1, 1, 2, 2, 3]))
