"""Expressions and statements as Python-like text, for people to read."""

from collections import Counter
from collections.abc import Sequence

from tensorsched.ir import index
from tensorsched.ir.expr import TRUE, Buffer, Const, Expr, Linear, Op, Read, Reduce, SizeVar, Var
from tensorsched.ir.operators import OPERATORS, Precedence
from tensorsched.ir.stmt import (
    NOTHING,
    Barrier,
    Block,
    Command,
    For,
    If,
    Program,
    Shared,
    Stmt,
    Store,
    expressions,
)
from tensorsched.ir.walk import postorder

# A subexpression gets a name if it is shared and longer than the first width, or longer than the
# second. Otherwise the text could be exponentially larger than the expression.
_SHARED_WIDTH, _ANY_WIDTH = 40, 400


def quote(name: str) -> str:
    """A user's name as one word on one line, whatever it contains."""
    return name if name.replace(".", "_").isidentifier() else repr(name)


def format_exprs(roots: Sequence[Expr]) -> tuple[list[str], list[str]]:
    """Assignments that name large shared parts, and the text of each root."""
    nodes = postorder(roots)
    uses = Counter(arg for node in nodes for arg in node.args)
    texts: dict[Expr, tuple[str, int]] = {}
    named: list[str] = []
    for node in nodes:
        text, rank = _format_node(node, texts)
        if uses[node] and len(text) > (_SHARED_WIDTH if uses[node] > 1 else _ANY_WIDTH):
            named.append(f"_{len(named)} = {text}")
            text, rank = f"_{len(named) - 1}", Precedence.ATOM
        texts[node] = text, rank
    return named, [texts[root][0] for root in roots]


def format_expr(expr: Expr) -> str:
    named, (text,) = format_exprs([expr])
    return "; ".join([*named, text])


def _format_node(node: Expr, texts: dict[Expr, tuple[str, int]]) -> tuple[str, int]:
    def show(arg: Expr, least: int = 0) -> str:
        text, rank = texts[arg]
        return text if rank >= least else f"({text})"

    def by_text(atom: Expr) -> tuple[bool, bool, str]:
        """Products with sizes are made anew by each rewrite, so their age is no steady order."""
        return (atom.is_of_sizes, not atom.args, show(atom)) if atom.sizes else (False, True, "~")

    def show_sum(terms: index.Terms, offset: int) -> str:
        ordered = sorted(
            terms.items(), key=lambda term: (term[1] < 0, -abs(term[1]), by_text(term[0]))
        )
        parts = [
            (
                factor,
                show(atom, Precedence.PRODUCT) + (f" * {abs(factor)}" if abs(factor) != 1 else ""),
            )
            for atom, factor in ordered
        ]
        if offset or not parts:
            parts.append((offset, str(abs(offset))))
        if parts[0][0] < 0:
            parts.insert(0, parts.pop() if offset > 0 else (1, "0"))
        return parts[0][1] + "".join(f" {'-+'[sign > 0]} {text}" for sign, text in parts[1:])

    if isinstance(node, Const):
        value = node.dtype.numpy.type(node.value) if node.dtype.is_float else node.value
        return str(value), Precedence.UNARY if node.value < 0 else Precedence.ATOM
    if isinstance(node, Var | SizeVar):
        return quote(node.name), Precedence.ATOM
    if isinstance(node, Linear):
        return show_sum(*index.terms_of(node)), Precedence.SUM
    if isinstance(node, Read):
        inside = ", ".join(map(show, node.indices)) or "()"
        mask = "" if node.mask is TRUE else f" if {show(node.mask)}"
        return f"{quote(node.buffer.name)}[{inside}{mask}]", Precedence.ATOM
    if isinstance(node, Reduce):
        axes = ", ".join(quote(axis.name) for axis in node.axes)
        return f"reduce({', '.join(map(show, node.args))}, axis=[{axes}])", Precedence.ATOM
    assert isinstance(node, Op)
    if node.name == "nonneg":
        terms, offset = index.terms_of(node.args[0])
        if all(atom in texts for atom in terms):
            sizes = {a: c for a, c in terms.items() if a.is_of_sizes}
            if sizes and len(sizes) < len(terms):  # The indices go on the left, as in i < n.
                rest = {a: c for a, c in terms.items() if a not in sizes}
                if all(factor < 0 for factor in rest.values()):
                    left = show_sum({a: -c for a, c in rest.items()}, 0)
                    return f"{left} < {show_sum(sizes, offset + 1)}", Precedence.COMPARE
            if all(factor < 0 for factor in terms.values()):
                return (
                    f"{show_sum({a: -c for a, c in terms.items()}, 0)} < {offset + 1}",
                    Precedence.COMPARE,
                )
            return f"{show_sum(terms, 0)} >= {-offset}", Precedence.COMPARE
    if node.name == "checked":
        return texts[node.args[0]]
    operator = OPERATORS.get(node.name)
    symbol, rank = (operator.symbol, operator.precedence) if operator else ("", None)
    if rank is None:
        function = symbol.format(dtype=node.dtype) or node.name
        return f"{function}({', '.join(map(show, node.args))})", Precedence.ATOM
    if rank is Precedence.UNARY:
        return symbol + show(node.args[0], rank), rank
    left = show(node.args[0], rank + (rank is Precedence.COMPARE))
    return f"{left} {symbol} {show(node.args[1], rank + 1)}", rank


def format_buffer(buffer: Buffer) -> str:
    scope = ""
    if isinstance(buffer, Shared):
        scope = "swizzled shared " if buffer.swizzle_bytes else "shared "
    return f"{quote(buffer.name)}: {scope}{buffer.dtype}[{', '.join(map(str, buffer.shape))}]"


def format_loop(name: str, kind: str, extent: str) -> str:
    return f"for {quote(name)} in {'range' if kind == 'serial' else kind}({extent}):"


def format_stmt(stmt: Stmt, indent: str = "") -> list[str]:
    if isinstance(stmt, Block):
        lines = [indent + format_buffer(buffer) for buffer in stmt.buffers]
        return lines + [line for part in stmt.body for line in format_stmt(part, indent)]
    if isinstance(stmt, Barrier):
        return [f"{indent}barrier({', '.join(quote(each.name) for each in stmt.buffers)})"]
    named, texts = format_exprs(expressions(stmt))
    lines, deeper = [indent + line for line in named], indent + "  "
    if isinstance(stmt, For):
        extent = texts[1] if texts[0] == "0" else ", ".join(texts)
        lines.append(indent + format_loop(stmt.var.name, stmt.kind, extent))
        return lines + format_stmt(stmt.body, deeper)
    if isinstance(stmt, If):
        lines += [f"{indent}if {texts[0]}:", *(format_stmt(stmt.then, deeper) or [deeper + "pass"])]
        if stmt.otherwise is not NOTHING:
            lines += [f"{indent}else:", *format_stmt(stmt.otherwise, deeper)]
        return lines
    if isinstance(stmt, Store):
        count, note = len(stmt.places), "  # streaming" * stmt.streaming
        note += f"  # atomic {stmt.atomic}" * bool(stmt.atomic)
        return [*lines, f"{indent}{', '.join(texts[:count])} = {', '.join(texts[count:])}{note}"]
    name = stmt.name if isinstance(stmt, Command) else type(stmt).__name__.lower()
    return [*lines, f"{indent}{name}({', '.join(texts)})"]


def format_program(program: Program) -> str:
    roles = {
        "input": program.inputs,
        "output": program.outputs,
        "constant": program.constants,
        "derived": program.derived,
        "temporary": program.temporaries,
    }
    lines = [f"{role} {format_buffer(each)}" for role, found in roles.items() for each in found]
    if program.setup:
        lines.append("once, when built:")
        lines += [line for nest in program.setup for line in format_stmt(nest.body, "  ")]
    for n, version in enumerate(program.all_versions):
        indent = "  " * bool(program.versions)
        lines += [format_version(n, version.condition)] * bool(indent)
        lines += [line for nest in version.nests for line in format_stmt(nest.body, indent)]
    return "\n".join(lines)


def format_version(number: int, condition: Expr) -> str:
    return "else:" if condition is TRUE else f"{'elif' if number else 'if'} {condition}:"
