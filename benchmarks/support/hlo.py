"""Reads the text of a program that XLA has optimised, far enough to say what each of its kernels moves."""

import math
import re
from dataclasses import dataclass

_BYTES = {"pred": 1, "s8": 1, "u8": 1, "bf16": 2, "f16": 2, "s16": 2, "u16": 2, "s64": 8, "u64": 8, "f64": 8}
_HEADER = re.compile(r"(?P<entry>ENTRY )?%(?P<name>\S+) \(.*\{")
_INSTRUCTION = re.compile(r"  (?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(,.*|)")


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * _BYTES.get(self.dtype, 4)


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    results: list[Array]
    on_host: bool  # whether a result is in the host's memory
    opcode: str
    operands: list["Instruction"]
    attributes: str
    called: dict[str, list["Instruction"]]  # the computations that it runs, by attribute: "body", "calls" and so on

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    @property
    def scopes(self) -> list[str]:
        """The words of the named scopes that it was traced in, outermost first."""
        found = re.search(r'op_name="([^"]*)"', self.attributes)
        return re.findall(r"\w+", found[1]) if found else []


def parse(text: str) -> list[Instruction]:
    """The entry computation. XLA prints everything before its first use, so one pass links it all."""
    computations: dict[str, list[Instruction]] = {}
    for line in text.splitlines():
        if header := _HEADER.fullmatch(line):
            current = computations[header["name"]] = []
            by_name: dict[str, Instruction] = {}
            if header["entry"]:
                entry = current
        elif parts := _INSTRUCTION.fullmatch(line):
            name, types, opcode, operands, attributes = parts.groups()
            arrays = re.findall(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]", types)
            results = [Array(dtype, tuple(map(int, re.findall(r"\d+", sides)))) for dtype, sides in arrays]
            inputs = [by_name[operand] for operand in re.findall(r"%([\w.-]+)", operands)]
            callees = re.findall(r"\b(body|calls|to_apply)=%([\w.-]+)", attributes)
            called = {role: computations[callee] for role, callee in callees}
            by_name[name] = Instruction(name, results, "S(5)" in types, opcode, inputs, attributes, called)
            current.append(by_name[name])
    return entry


def bytes_moved(kernel: Instruction) -> int:
    """What a kernel reads from and writes to the card's memory. A slice or an update in place moves only its part."""
    if not kernel.opcode.startswith("fusion"):
        return kernel.bytes + sum(operand.bytes for operand in kernel.operands)
    body = kernel.called["calls"]
    users = {step: [user for user in body if step in user.operands] for step in body}

    def read(array: Instruction) -> int:
        total = 0
        for user in users[array]:
            indexed = user.operands[0] is array
            if indexed and user.opcode in ("slice", "dynamic-slice", "gather"):
                total += user.bytes
            elif user.opcode == "bitcast" and users[user]:
                total += read(user)
            elif not (indexed and user.opcode in ("dynamic-update-slice", "scatter")):
                total += array.bytes
        # A gather may read a row many times. Anything else finds it in the cache the second time.
        return total if gathers(array) else min(total, array.bytes)

    def gathers(array: Instruction) -> bool:
        return any(user.opcode == "gather" or (user.opcode == "bitcast" and gathers(user)) for user in users[array])

    written = body[-1].bytes
    for step in body:
        if step.opcode == "dynamic-update-slice":
            written += step.operands[1].bytes - step.bytes
        elif step.opcode == "scatter":
            written += 2 * step.operands[-1].bytes - step.bytes
    return max(written, 0) + sum(read(step) for step in body if step.opcode == "parameter")
