; NVVM's intrinsics, as the PTX manual defines their instructions.

; What each lane hands to its warp. There are two rounds of it, since a lane may be handing in the
; next while another still reads the last.
%Slot = type [4 x i64]
@slots = internal global [2 x [32 x %Slot]] zeroinitializer, align 32

define i32 @sim.read.ptx.sreg.tid.x() {
  %n = load i32, $thread
  ret i32 %n
}

define i32 @sim.read.ptx.sreg.ctaid.x() {
  %n = load i32, $block
  ret i32 %n
}

define void @sim.barrier.cta.sync.aligned.all(i32 %barrier) {
  call void @wait(i64 0)
  ret void
}

define internal i32 @lane() alwaysinline {
  %thread = load i32, $thread
  %lane = and i32 %thread, 31
  ret i32 %lane
}

define internal ptr @warp_slots() alwaysinline {
  %round = load i64, $round
  %parity = and i64 %round, 1
  %all = getelementptr [32 x %Slot], ptr @slots, i64 %parity
  ret ptr %all
}

define internal ptr @slot(ptr %all, i32 %lane) alwaysinline {
  %one = getelementptr %Slot, ptr %all, i32 %lane
  ret ptr %one
}

; For a whole warp, which is all that is emitted.
define i32 @sim.shfl.sync.bfly.i32(i32 %members, i32 %value, i32 %distance, i32 %last_lane) {
  %all = call ptr @warp_slots()
  %lane = call i32 @lane()
  %mine = call ptr @slot(ptr %all, i32 %lane)
  store i32 %value, ptr %mine
  call void @wait(i64 1)
  %other = xor i32 %lane, %distance
  %theirs = call ptr @slot(ptr %all, i32 %other)
  %result = load i32, ptr %theirs
  ret i32 %result
}

; The data moves at once. The hook has marked it in flight, and refuses any access until the wait.
define internal void @copy(ptr %to, ptr %from, i32 %size, i32 %present) alwaysinline {
  call void @llvm.memset(ptr %to, i8 0, i32 %size, i1 false)
  call void @llvm.memcpy(ptr %to, ptr %from, i32 %present, i1 false)
  ret void
}

define void @sim.cp.async.commit.group() {
  %me = call ptr @current()
  %at = getelementptr %Thread, ptr %me, i64 0, i32 3, i32 0
  %groups = load i32, ptr %at
  %more = add i32 %groups, 1
  store i32 %more, ptr %at
  ret void
}

; Only kernels that an earlier release has exported call this.
define void @sim.cp.async.wait.all() {
  call void @sim.cp.async.wait.group(i32 -1)
  ret void
}

; Lands the thread's copies, newest first, but for those of its last `left` groups or of no group.
define void @sim.cp.async.wait.group(i32 %left) {
entry:
  %me = call ptr @current()
  %newest = getelementptr %Thread, ptr %me, i64 0, i32 2
  %counts_at = getelementptr %Thread, ptr %me, i64 0, i32 3
  %counts = load {i32, i32}, ptr %counts_at
  %groups = extractvalue {i32, i32} %counts, 0
  %fences = extractvalue {i32, i32} %counts, 1
  %first_left = sub i32 %groups, %left
  %epoch = load i32, $epoch
  br label %test
test:
  %from = phi ptr [%newest, %entry], [%link, %sort], [%from, %land]
  %cell = load ptr, ptr %from
  %is_end = icmp eq ptr %cell, null
  br i1 %is_end, label %done, label %sort
sort:
  %link = getelementptr %Cell, ptr %cell, i64 0, i32 2
  %stamp = getelementptr %SharedCell, ptr %cell, i64 0, i32 2
  %group = load i32, ptr %stamp
  %is_due = icmp slt i32 %group, %first_left
  br i1 %is_due, label %land, label %test
land:
  %older = load ptr, ptr %link
  store ptr %older, ptr %from
  store ptr null, ptr %link
  store i32 %epoch, ptr %cell
  store i32 %fences, ptr %stamp
  br label %test
done:
  ret void
}

define internal ptr @name_rows(ptr %row) {
  %all = call ptr @warp_slots()
  %lane = call i32 @lane()
  %mine = call ptr @slot(ptr %all, i32 %lane)
  store ptr %row, ptr %mine
  call void @wait(i64 1)
  ret ptr %all
}

; Lanes 8 * m to 8 * m + 7 have named the rows of matrix m.
define internal i32 @element(ptr %all, i32 %matrix, i32 %x, i32 %y, i1 %transposed) alwaysinline {
  %row = select i1 %transposed, i32 %y, i32 %x
  %column = select i1 %transposed, i32 %x, i32 %y
  %before = mul i32 %matrix, 8
  %lane = add i32 %before, %row
  %slot = call ptr @slot(ptr %all, i32 %lane)
  %start = load ptr, ptr %slot
  %at = getelementptr i16, ptr %start, i32 %column
  %bits = load i16, ptr %at
  %word = zext i16 %bits to i32
  ret i32 %word
}

; Each group of four lanes gets one row of a matrix, two elements a lane.
define internal i32 @fragment(ptr %all, i32 %matrix, i1 %transposed) {
  %lane = call i32 @lane()
  %group = lshr i32 %lane, 2
  %in_group = and i32 %lane, 3
  %even = shl i32 %in_group, 1
  %odd = add i32 %even, 1
  %low = call i32 @element(ptr %all, i32 %matrix, i32 %group, i32 %even, i1 %transposed)
  %high = call i32 @element(ptr %all, i32 %matrix, i32 %group, i32 %odd, i1 %transposed)
  %shifted = shl i32 %high, 16
  %word = or i32 %low, %shifted
  ret i32 %word
}

; The operands of `mma`, a line in each row, which `products.py` fills and reads. Like the slots,
; they have two rounds.
@lines = internal global [2 x [24 x [32 x i32]]] zeroinitializer, align 128

define internal ptr @warp_lines() alwaysinline {
  %round = load i64, $round
  %parity = and i64 %round, 1
  %all = getelementptr [24 x [32 x i32]], ptr @lines, i64 %parity
  ret ptr %all
}

define <2 x half> @sim.ff2f16x2.rn(float %high, float %low) {
  %first = insertelement <2 x float> poison, float %low, i32 0
  %both = insertelement <2 x float> %first, float %high, i32 1
  %pair = fptrunc <2 x float> %both to <2 x half>
  ret <2 x half> %pair
}

define internal i16 @to_bfloat(float %x) alwaysinline {
  %bits = bitcast float %x to i32
  %top = lshr i32 %bits, 16
  %odd = and i32 %top, 1
  %half = add i32 %odd, 32767
  %sum = add i32 %bits, %half
  %nearest = lshr i32 %sum, 16
  %is_nan = fcmp uno float %x, 0.0
  %result = select i1 %is_nan, i32 32767, i32 %nearest
  %narrow = trunc i32 %result to i16
  ret i16 %narrow
}

; It gives the bits of two bfloat16. A CPU's code for that type would need a library.
define <2 x half> @sim.ff2bf16x2.rn(float %high, float %low) {
  %a = call i16 @to_bfloat(float %low)
  %b = call i16 @to_bfloat(float %high)
  %first = insertelement <2 x i16> poison, i16 %a, i32 0
  %both = insertelement <2 x i16> %first, i16 %b, i32 1
  %pair = bitcast <2 x i16> %both to <2 x half>
  ret <2 x half> %pair
}

define i32 @sim.f2tf32.rna(float %x) {
  %bits = bitcast float %x to i32
  %sum = add i32 %bits, 4096
  %is_nan = fcmp uno float %x, 0.0
  %whole = select i1 %is_nan, i32 2147483647, i32 %sum
  %kept = and i32 %whole, -8192
  ret i32 %kept
}

declare float @exp2f(float)

define float @sim.ex2.approx.ftz.f32(float %x) {
  %power = call float @exp2f(float %x)
  %is_subnormal = fcmp olt float %power, 0x3810000000000000
  %result = select i1 %is_subnormal, float 0.0, float %power
  ret float %result
}

; Inline PTX is left to Python. Each lane puts its operands in its row, and finds its results there.
@ts_operand_rows = global [32 x [$OPERANDS x i64]] zeroinitializer, align 64

define ptr @ts_operands() {
  %lane = call i32 @lane()
  %row = getelementptr [$OPERANDS x i64], ptr @ts_operand_rows, i32 %lane
  ret ptr %row
}

define void @ts_interpret(ptr %text, i1 %by_warp) {
entry:
  br i1 %by_warp, label %meet, label %ask
meet:
  call void @wait(i64 1)
  %lane = call i32 @lane()
  %is_first = icmp eq i32 %lane, 0
  br i1 %is_first, label %ask, label %done
ask:
  store ptr %text, $text
  call void @wait(i64 2)
  br label %done
done:
  ret void
}
