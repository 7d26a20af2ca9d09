"""`mma.sync` as LLVM IR for the CPU, from the PTX manual's layouts.

Each lane widens the elements of its six words, and puts each where it belongs in a table of lines:
the 16 rows of A and then the 8 columns of B. Once the warp has met, it adds up its four totals.
"""

from collections.abc import Sequence

# For each type in an intrinsic's name: how many elements a word has, and how they are widened.
# Those of float16 are named for their totals.
_WIDENED = {
    "f32": (2, ["bitcast {word} to <2 x half>", "fpext <2 x half> {last} to <2 x float>"]),
    "bf16": (
        2,
        [
            "bitcast {word} to <2 x i16>",
            "zext <2 x i16> {last} to <2 x i32>",
            "shl <2 x i32> {last}, splat (i32 16)",
        ],
    ),
    "tf32": (1, ["bitcast {word} to <1 x i32>", "and <1 x i32> {last}, splat (i32 -8192)"]),
    "s8": (4, ["bitcast {word} to <4 x i8>", "sext <4 x i8> {last} to <4 x i32>"]),
    "u8": (4, ["bitcast {word} to <4 x i8>", "zext <4 x i8> {last} to <4 x i32>"]),
}
# For each word, the line of its group 0, and which half of the terms it has.
_WORDS = (0, 0), (8, 0), (0, 1), (8, 1), (16, 0), (16, 1)


def product(name: str, types: Sequence[str]) -> tuple[list[str], list[str]]:
    """The body of the intrinsic `name`, and an instruction for each of its four results."""
    kinds, total = name.split("row.col.")[1].split("."), types[-1]
    count = _WIDENED[kinds[0]][0]
    lines = [
        "%all = call ptr @warp_lines()",
        "%lane = call i32 @lane()",
        "%group = lshr i32 %lane, 2",
        "%pair = and i32 %lane, 3",
        f"%term = mul i32 %pair, {count}",
        "%column = shl i32 %pair, 1",
        "%own = getelementptr [32 x i32], ptr %all, i32 %group, i32 %term",
        "%rows = getelementptr [32 x i32], ptr %all, i32 %group",
        "%columns = getelementptr [32 x i32], ptr %all, i32 %column",
    ]
    for n, (line, half) in enumerate(_WORDS):
        kind = kinds[0] if n < 4 else kinds[-1]
        for step, text in enumerate(_WIDENED[kind][1]):
            operands = {"word": f"{types[n]} %x{n}", "last": f"%w{n}.{step - 1}"}
            lines.append(f"%w{n}.{step} = {text.format(**operands)}")
        wide = f"<{count} x {'float' if kind == 'f32' else 'i32'}>"
        lines.append(f"%at{n} = getelementptr i32, ptr %own, i32 {32 * line + 4 * count * half}")
        lines.append(f"store {wide} %w{n}.{step}, ptr %at{n}, align 4")
    lines.append("call void @wait(i64 1)")
    vector, results = f"<{8 * count} x {total}>", []
    for n in range(4):
        for side, start, line in ("a", "%rows", 8 * (n // 2)), ("b", "%columns", 16 + n % 2):
            lines.append(f"%{side}_at{n} = getelementptr [32 x i32], ptr {start}, i32 {line}")
            lines.append(f"%{side}{n} = load {vector}, ptr %{side}_at{n}, align 4")
        if total == "float":
            lines.append(f"%p{n} = fmul {vector} %a{n}, %b{n}")
            results.append(f"call float @llvm.vector.reduce.fadd(float %x{6 + n}, {vector} %p{n})")
        else:
            lines.append(f"%p{n} = mul {vector} %a{n}, %b{n}")
            lines.append(f"%sum{n} = call i32 @llvm.vector.reduce.add({vector} %p{n})")
            results.append(f"add i32 %sum{n}, %x{6 + n}")
    return lines, results
