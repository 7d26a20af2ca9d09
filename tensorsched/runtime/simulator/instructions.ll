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

define void @sim.cp.async.wait.all() {
entry:
  %me = call ptr @current()
  %newest = getelementptr %Thread, ptr %me, i64 0, i32 2
  %first = load ptr, ptr %newest
  store ptr null, ptr %newest
  %epoch = load i32, $epoch
  br label %test
test:
  %cell = phi ptr [%first, %entry], [%older, %land]
  %is_end = icmp eq ptr %cell, null
  br i1 %is_end, label %done, label %land
land:
  %link = getelementptr %Cell, ptr %cell, i64 0, i32 2
  %older = load ptr, ptr %link
  store ptr null, ptr %link
  store i32 %epoch, ptr %cell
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

; A lane's slot holds a0 to a7 and then b0 to b3. Each pair of terms of a row of A, or of a column
; of B, lies with one of that line's group of four lanes. `first` is where the line starts in a
; slot, and `skip` how much further its terms from 8 on lie.
define internal float @factor(ptr %all, i32 %group, i32 %k, i32 %first, i32 %skip, i1 %is_bfloat) alwaysinline {
  %pair = lshr i32 %k, 1
  %in_group = and i32 %pair, 3
  %before = shl i32 %group, 2
  %lane = add i32 %before, %in_group
  %side = and i32 %k, 1
  %upper = lshr i32 %k, 3
  %further = mul i32 %upper, %skip
  %start = add i32 %first, %further
  %n = add i32 %start, %side
  %slot = call ptr @slot(ptr %all, i32 %lane)
  %at = getelementptr i16, ptr %slot, i32 %n
  %bits = load i16, ptr %at
  %half = bitcast i16 %bits to half
  %from_half = fpext half %half to float
  %word = zext i16 %bits to i32
  %top = shl i32 %word, 16
  %from_bfloat = bitcast i32 %top to float
  %value = select i1 %is_bfloat, float %from_bfloat, float %from_half
  ret float %value
}

; Total `i` of a lane is in the row of its group, plus 8 from i = 2, and in column
; 2 * (lane % 4) + i % 2.
define internal float @total(ptr %all, i32 %i, float %before, i1 %is_bfloat) {
entry:
  %lane = call i32 @lane()
  %group = lshr i32 %lane, 2
  %in_group = and i32 %lane, 3
  %even = shl i32 %in_group, 1
  %side = and i32 %i, 1
  %column = add i32 %even, %side
  %row_start = and i32 %i, 2
  br label %term
term:
  %k = phi i32 [0, %entry], [%following, %term]
  %sum = phi float [%before, %entry], [%grown, %term]
  %a = call float @factor(ptr %all, i32 %group, i32 %k, i32 %row_start, i32 4, i1 %is_bfloat)
  %b = call float @factor(ptr %all, i32 %column, i32 %k, i32 8, i32 2, i1 %is_bfloat)
  %product = fmul float %a, %b
  %grown = fadd float %sum, %product
  %following = add i32 %k, 1
  %more = icmp slt i32 %following, 16
  br i1 %more, label %term, label %done
done:
  ret float %grown
}
