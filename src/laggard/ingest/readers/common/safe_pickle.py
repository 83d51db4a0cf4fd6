"""Loads a pickle that holds only plain data.

The standard unpickler, even with every global refused, can be made to allocate gigabytes for its memo, or to
overflow the stack while hashing a key. This one has no opcode that names or calls anything.
"""

import pickle
import struct
from typing import Any

from laggard.files import limits
from laggard.schema.errors import LaggardError

_BINGET, _MARK, _STOP = pickle.BINGET[0], pickle.MARK[0], pickle.STOP[0]
_CONSTANTS = {
    pickle.NONE[0]: None,
    pickle.NEWTRUE[0]: True,
    pickle.NEWFALSE[0]: False,
    pickle.EMPTY_TUPLE[0]: (),
}
_EMPTY = {pickle.EMPTY_LIST[0]: list, pickle.EMPTY_DICT[0]: dict}
_TUPLES = {pickle.TUPLE1[0]: 1, pickle.TUPLE2[0]: 2, pickle.TUPLE3[0]: 3}
_ADD_ONE = {pickle.APPEND[0]: 1, pickle.SETITEM[0]: 2}
_ADD_MARKED = (pickle.APPENDS[0], pickle.SETITEMS[0])
# Opcodes with a number after them: what the number is, and how it is written.
_NUMBERED = {
    opcode[0]: (meaning, struct.Struct(layout))
    for opcode, meaning, layout in (
        (pickle.BININT1, "value", "B"),
        (pickle.BININT2, "value", "<H"),
        (pickle.BININT, "value", "<i"),
        (pickle.BINFLOAT, "value", ">d"),
        (pickle.LONG_BINGET, "get", "<I"),
        (pickle.BINPUT, "put", "B"),
        (pickle.LONG_BINPUT, "put", "<I"),
        (pickle.SHORT_BINUNICODE, "text", "B"),
        (pickle.BINUNICODE, "text", "<I"),
        (pickle.LONG1, "long", "B"),
        (pickle.PROTO, "ignore", "B"),
        (pickle.FRAME, "ignore", "<Q"),
    )
}


def load_plain(data: bytes) -> Any:
    try:
        return _load(data)
    except (IndexError, KeyError, struct.error, TypeError, ValueError) as error:
        raise LaggardError("its pickle is cut short or damaged") from error


def _load(data: bytes) -> Any:
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[int, Any] = {}
    at = 0
    while (opcode := data[at]) != _STOP:
        at += 1
        if opcode == _BINGET:
            stack.append(memo[data[at]])
            at += 1
        elif opcode in _NUMBERED:
            meaning, layout = _NUMBERED[opcode]
            (number,) = layout.unpack_from(data, at)
            at += layout.size
            if meaning == "value":
                stack.append(number)
            elif meaning == "get":
                stack.append(memo[number])
            elif meaning == "put":
                memo[number] = stack[-1]
            elif meaning == "text":
                stack.append(data[at : (at := at + number)].decode(errors="replace"))
            elif meaning == "long":
                stack.append(int.from_bytes(data[at : (at := at + number)], "little", signed=True))
        elif opcode == _MARK:
            outer.append(stack)
            stack = []
            if len(outer) > limits.NESTING:
                raise LaggardError(f"it nests more than {limits.NESTING} levels deep")
        elif opcode in _EMPTY:
            stack.append(_EMPTY[opcode]())
        elif opcode in _ADD_MARKED:
            items, stack = stack, outer.pop()
            _add(stack[-1], items)
        elif opcode in _CONSTANTS:
            stack.append(_CONSTANTS[opcode])
        elif opcode == pickle.MEMOIZE[0]:
            memo[len(memo)] = stack[-1]
        elif opcode in _TUPLES:
            stack[-_TUPLES[opcode] :] = [tuple(stack[-_TUPLES[opcode] :])]
        elif opcode == pickle.TUPLE[0]:
            items, stack = stack, outer.pop()
            stack.append(tuple(items))
        elif opcode in _ADD_ONE:
            items = [stack.pop() for _ in range(_ADD_ONE[opcode])]
            _add(stack[-1], items[::-1])
        else:
            raise LaggardError(f"its pickle holds more than plain data at byte {at}, and could run code")
    return stack.pop()


def _add(container: Any, items: list[Any]) -> None:
    if isinstance(container, list):
        container.extend(items)
    elif isinstance(container, dict) and {*map(type, items[::2])} <= {str, int}:
        container.update(zip(items[::2], items[1::2], strict=True))
    else:
        raise TypeError
