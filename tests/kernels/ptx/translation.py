"""Translates the integer part of PTX into a C function that runs one thread. See runtime.h.

Every register is 64 bits wide. An instruction casts what it reads to its own type, so the bits
above a narrower result may hold anything.
"""

import re

SPECIAL = {"%tid.x": "thread", "%ctaid.x": "program", "%laneid": "lane", "global_smem": "0"}
OPERATORS = {"add": "+", "sub": "-", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")


def to_c(ptx):
    """Return the source, and the number of registers that a thread needs."""
    lines, translation, body = ptx.splitlines(), Translation(), []
    end = next(n for n, line in enumerate(lines) if line.startswith("$L__func_end"))
    for number in range(lines.index("{") + 1, end):
        line = lines[number].partition("//")[0].strip()
        if label := re.fullmatch(r"\$(\w+):", line):
            body.append(f"{label[1]}:;")
            continue
        statements = (each.lstrip("{} \t") for each in line.split(";"))
        body += [translation.of(each, number) for each in statements if each and each[0] != "."]
    head = '#include "runtime.h"\nStop step(u64 *r, int *place, int thread) {\n'
    head += (
        "int lane = thread % WARP; u64 *warp = met + thread - lane; switch (*place) { case 0:;\n"
    )
    return head + "\n".join(body) + "\n} return ENDED; }", len(translation.registers)


def _type(name):
    return "u8" if name == "pred" else name.replace("b", "u")


def _elements(operand):
    return [each.strip() for each in operand.strip("{} ").split(",")]


def _combined(operation, a, b):
    if operation in ("min", "max"):
        return f"({a} {'<' if operation == 'min' else '>'} {b} ? {a} : {b})"
    return f"({a} {OPERATORS[operation]} {b})"


class Translation:
    """A method named for an instruction gives its C, and gets its modifiers and its operands."""

    def __init__(self):
        self.registers, self._stops = {}, 0

    def of(self, statement, line):
        guard, name, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement).groups()
        operation, *modifiers = name.split(".")
        operands, self._line = [each.strip() for each in OPERAND.findall(rest)], line
        if method := getattr(self, f"_{operation}", None):
            code = method(modifiers, *operands)
        else:
            code = self.assigned(operands[0], self.computed(operation, modifiers, operands[1:]))
        return f"if ({self.value(guard)}) {{ {code} }}" if guard else f"{{ {code} }}"

    def value(self, operand, kind="u64"):
        if operand.startswith("!"):
            return f"(!{self.value(operand[1:])})"
        if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", operand):
            return f"(({_type(kind)}){int(operand.rstrip('U'), 0) % 2**64}ull)"
        return f"(({_type(kind)}){SPECIAL.get(operand) or self.register(operand)})"

    def register(self, name):
        return f"r[{self.registers.setdefault(name, len(self.registers))}]"

    def assigned(self, name, expression):
        return "" if name == "_" else f"{self.register(name)} = {expression};"

    def stop(self, why):
        self._stops += 1
        return f"*place = {self._stops}; return {why}; case {self._stops}:;"

    def meet(self, number):
        return f"offered[thread] = {number}; {self.stop('MEETS_WARP')}"

    def address(self, operand):
        base, _, offset = operand.strip("[] ").partition("+")
        return f"({self.value(base.strip())} + {int(offset or 0)})"

    def pointer(self, modifiers, operand, access, count=1):
        """Declare `p`, which points to `count` numbers of the instruction's type."""
        kind, address = _type(modifiers[-1]), self.address(operand)
        if any(each.startswith("shared") for each in modifiers):
            return f"{kind} *p = (void *)(shared + (u32){address});"
        return (
            f"{kind} *p = global({address}, {count} * sizeof *p, thread, {access}, {self._line});"
        )

    def computed(self, operation, modifiers, operands):
        kind = modifiers[-1]
        if kind.endswith("16x2"):
            half = _type(kind.removesuffix("x2"))
            halves = (
                [f"({half})({self.value(each)} >> {by})" for each in operands] for by in (0, 16)
            )
            low, high = (f"(u64)(u16){_combined(operation, *each)}" for each in halves)
            return f"{low} | {high} << 16"
        bits = 1 if kind == "pred" else int(kind[1:])
        wide = "s64" if kind[0] == "s" else "u64"
        a, b, c, *_ = (*(f"({wide}){self.value(each, kind)}" for each in operands), "", "", "")
        match operation, *modifiers[:-1]:
            case ("not",):
                return f"!{a}" if kind == "pred" else f"~{a}"
            case ("neg",):
                return f"-{a}"
            case ("add" | "sub" | "and" | "or" | "xor" | "min" | "max",):
                return _combined(operation, a, b)
            case ("mul" | "mad", half):
                added = f" + {self.value(operands[2])}" if c else ""
                product = f"({'' if wide == 's64' else 'unsigned '}__int128){a} * {b} >> {bits}"
                return f"(u64)({product if half == 'hi' else f'{a} * {b}'}){added}"
            case ("div" | "rem",):
                return f"{b} ? {a} {'/' if operation == 'div' else '%'} {b} : -1"
            case ("shl" | "shr",):
                by, way = self.value(operands[1], "u32"), "<<" if operation == "shl" else ">>"
                return f"{by} < {bits} ? {a} {way} {by} : {a} {way} 63 {way} 1"
            case ("shf", way, "wrap"):
                joined = f"({b} << 32 | {a})"
                return f"{joined} << {c} % 32 >> 32" if way == "l" else f"{joined} >> {c} % 32"
            case ("cvt", to):
                return f"({_type(to)}){a}"
            case ("setp", comparison):
                return f"{a} {COMPARISONS[comparison]} {b}"
            case ("selp",):
                return f"{c} ? {a} : {b}"
            case ("prmt",):
                return f"permuted({a}, {b}, {c})"
            case ("popc",):
                return f"__builtin_popcountll({a})"
            case ("bfe",):
                first, length = map(int, operands[1:])
                return f"({wide})((u64){a} << {64 - first - length}) >> {64 - length}"
            case ("bfi",):
                first, length = map(int, operands[2:])
                mask = f"{(2**length - 1) << first}ull"
                return f"{b} & ~{mask} | {a} << {first} & {mask}"
        raise NotImplementedError(".".join([operation, *modifiers]))

    def _ret(self, modifiers):
        return "return ENDED;"

    def _bra(self, modifiers, label):
        return f"goto {label[1:]};"

    def _bar(self, modifiers, *_):
        return self.stop("MEETS_WARP" if "warp" in modifiers else "AT_BARRIER")

    _barrier = _bar

    def _fence(self, modifiers):
        return ""

    def _mov(self, modifiers, to, source):
        if modifiers == ["pred"]:
            return self.assigned(to, f"!!{self.value(source)}")
        parts, names = _elements(source), _elements(to)
        bits = int(modifiers[-1][1:]) // max(len(parts), len(names))
        kind = f"u{bits}" if len(parts) > 1 else "u64"
        joined = " | ".join(
            f"(u64){self.value(p, kind)} << {bits * n}" for n, p in enumerate(parts)
        )
        taken = (self.assigned(name, f"v >> {bits * n}") for n, name in enumerate(names))
        return f"u64 v = {joined}; {' '.join(taken)}"

    def _ld(self, modifiers, to, source):
        if any(each.startswith("param") for each in modifiers):
            return self.assigned(to, f"parameters[{source.strip('[]')[-1]}]")
        names = _elements(to)
        loads = (self.assigned(name, f"p[{n}]") for n, name in enumerate(names))
        return self.pointer(modifiers, source, "READ", len(names)) + " ".join(loads)

    def _st(self, modifiers, to, source):
        parts = _elements(source)
        stores = (f"p[{n}] = {self.value(part)};" for n, part in enumerate(parts))
        return self.pointer(modifiers, to, "WRITE", len(parts)) + " ".join(stores)

    def _atom(self, modifiers, result, to, operand):
        new = _combined(modifiers[-2], "old", self.value(operand, modifiers[-1]))
        pointer = self.pointer(modifiers, to, "ATOMIC")
        return f"{pointer} __typeof__(*p) old = *p; *p = {new}; {self.assigned(result, 'old')}"

    def _red(self, modifiers, to, operand):
        return self._atom(modifiers, "_", to, operand)

    def _shfl(self, modifiers, to, source, distance, clamp, _):
        assert clamp in ("0", "31")
        n = self.value(distance, "s32")
        lanes = {"bfly": f"lane ^ {n}", "up": f"lane < {n} ? lane : lane - {n}", "idx": f"{n} & 31"}
        return self.meet(self.value(source)) + self.assigned(to, f"warp[{lanes[modifiers[1]]}]")

    def _redux(self, modifiers, to, source, _):
        kind = _type(modifiers[-1])
        step = _combined(modifiers[1], "v", f"({kind})warp[i]")
        loop = f"{kind} v = warp[0]; for (int i = 1; i < WARP; i++) v = {step};"
        return self.meet(self.value(source)) + loop + self.assigned(to, "v")

    def _ldmatrix(self, modifiers, to, source):
        loads = (
            self.assigned(name, f"{low} | (u32){high} << 16")
            for name, low, high in self.fragments(modifiers, to)
        )
        return self.meet(self.address(source)) + " ".join(loads) + self.stop("MEETS_WARP")

    def _stmatrix(self, modifiers, to, source):
        stores = (
            f"{low} = {self.value(part)}; {high} = {self.value(part)} >> 16;"
            for part, low, high in self.fragments(modifiers, source)
        )
        return self.meet(self.address(to)) + " ".join(stores) + self.stop("MEETS_WARP")

    def fragments(self, modifiers, registers):
        """Yield each register with its two elements of a matrix, whose rows 8 lanes point to."""
        places = [("lane / 4", f"lane % 4 * 2 + {half}") for half in (0, 1)]
        places = [place[::-1] for place in places] if "trans" in modifiers else places
        for matrix, name in enumerate(_elements(registers)):
            rows = (f"(shared + (u32)warp[{8 * matrix} + {row}]))[{at}]" for row, at in places)
            yield name, *(f"((u16 *){each}" for each in rows)
