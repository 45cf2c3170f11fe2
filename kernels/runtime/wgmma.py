"""Finding, in sm_90 machine code, writes to registers that a `wgmma` may still be reading.

A `wgmma` runs in the background until a wait ends it. If its left operand is in registers, writing them before then
is undefined. Triton keeps one step of a loop in flight and may load the next step's operand into the same registers,
and ptxas does not always notice.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/ +(@\S+ +)?([^;]*?) *;")
_INSTRUCTION_BYTES = 16
_LEFT_OPERAND = re.compile(r"\wGMMA\S* R\d+, R(\d+)")
# The result is the first operand, or follows a predicate. Barriers and jumps only read theirs.
_RESULT = re.compile(r"(?!\wGMMA|BAR|WARPSYNC|NANOSLEEP|BRX|CALL|RET)(?:(?:SHFL|LOP3|ATOM)\S* P\w,|\S+) R(\d+)")
_COMMIT = re.compile(r"\wGMMA.*gsb0")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)")  # until at most so many commits are in flight
_JUMP = re.compile(r"(?:BRA|CALL).* (0x\w+)$")
_END_OF_PATH = re.compile(r"EXIT$|RET|BRA 0x")
_MOST_COMMITS = 64  # more than a wait can allow


class Instruction(NamedTuple):
    text: str
    is_conditional: bool


def takes_registers(ptx: str) -> bool:
    """Whether any `wgmma` has its left operand in registers, and not in shared memory."""
    return re.search(r"wgmma\.mma_async\S*\s+\{[^}]*\},\s*\{", ptx) is not None


def racing_writes(sass: str) -> list[int]:
    """The addresses of the instructions that may overwrite the left operand of a `wgmma` in flight."""
    code = {int(address, 16): Instruction(text, bool(guard)) for address, guard, text in _INSTRUCTION.findall(sass)}
    found = set()
    for start, instruction in code.items():
        if operand := _LEFT_OPERAND.match(instruction.text):
            for address in _while_in_flight(code, start):
                # The operand is four registers. It is aligned to its size, and so is a result of two or four.
                result = _RESULT.match(code[address].text)
                if result and int(result[1]) // 4 == int(operand[1]) // 4:
                    found.add(address)
    return sorted(found)


def _while_in_flight(code: Mapping[int, Instruction], start: int) -> Iterator[int]:
    """The addresses on every path from the `wgmma` at `start` to a wait that ends it."""
    seen, paths = set(), [(start, 0)]
    while paths:
        address, commits = state = paths.pop()
        if state in seen or address not in code:
            continue
        seen.add(state)
        text, is_conditional = code[address]
        wait = _WAIT.match(text)
        if wait and not is_conditional and commits > int(wait[1], 16):
            continue
        yield address
        if _COMMIT.match(text) and not is_conditional:
            commits = min(commits + 1, _MOST_COMMITS)
        if jump := _JUMP.match(text):
            paths.append((int(jump[1], 16), commits))
        if is_conditional or not _END_OF_PATH.match(text):
            paths.append((address + _INSTRUCTION_BYTES, commits))
