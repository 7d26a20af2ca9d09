; A block's threads as fibres, and the checks on their accesses. A name after a dollar sign is the
; address of a field of `machine.State`.
;
; A warp's threads run in turn until each waits at a barrier, waits for its warp, or ends. All must
; stop at the same site. An epoch is the time between two barriers.

@ts_state = global [32 x i64] zeroinitializer
@shared = global [262144 x i8] zeroinitializer, align 1024
; A `jmp_buf` and a `ucontext_t`, with room to spare.
@scheduler = internal global [480 x i8] zeroinitializer, align 16
@context = internal global [8192 x i8] zeroinitializer, align 16

; Where a thread has stopped; whether it waits for its block (0), its warp (1) or Python (2); its
; last copy in flight; how many groups of copies and how many fences it has made; and its `jmp_buf`.
%Thread = type {i64, i64, ptr, {i32, i32}, [480 x i8]}
; `machine.Site`
%Site = type {i64, i64, i64, i64, ptr, i64, i64}
; For one element: the epoch and thread of its last write, and of its last read. While a copy is
; in flight the first is -1, and the last two hold the cell of the same thread's copy before it.
%Cell = type {i32, i32, i32, i32}
; Shared memory has one array of cells for all its buffers. `machine.SHARED_CELL` names the rest.
%SharedCell = type {%Cell, i32, i32, i32, i32}

declare i32 @getcontext(ptr)
declare void @makecontext(ptr, ptr, i32, ...)
declare i32 @setcontext(ptr)
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32) noreturn

; `swapcontext` would make a system call each time. With `to` null, this enters `@context`.
define internal void @switch(ptr %from, ptr %to) noinline {
entry:
  %again = call i32 @_setjmp(ptr %from) returns_twice
  %is_back = icmp ne i32 %again, 0
  br i1 %is_back, label %back, label %leave
leave:
  %is_new = icmp eq ptr %to, null
  br i1 %is_new, label %enter, label %resume
enter:
  call i32 @setcontext(ptr @context)
  unreachable
resume:
  call void @_longjmp(ptr %to, i32 1)
  unreachable
back:
  ret void
}

define internal ptr @thread(i64 %number) alwaysinline {
  %all = load ptr, $records
  %one = getelementptr %Thread, ptr %all, i64 %number
  ret ptr %one
}

define internal ptr @current() alwaysinline {
  %number = load i64, $thread
  %one = call ptr @thread(i64 %number)
  ret ptr %one
}

define internal void @wait(i64 %awaited) {
  %me = call ptr @current()
  %reason = getelementptr %Thread, ptr %me, i64 0, i32 1
  store i64 %awaited, ptr %reason
  %context = getelementptr %Thread, ptr %me, i64 0, i32 4
  call void @switch(ptr %context, ptr @scheduler)
  ret void
}

define internal void @fail(i64 %problem, i32 %other) {
  store i64 %problem, $problem
  %wide = sext i32 %other to i64
  store i64 %wide, $other
  call void @wait(i64 0)
  unreachable
}

; One fibre serves the same thread of every block.
define internal void @fibre() {
  br label %again
again:
  call void @wait(i64 0)
  %kernel = load ptr, $kernel
  %arguments = load ptr, $arguments
  call void %kernel(ptr %arguments)
  call void @ts_meet(i32 -1)
  br label %again
}

; `ucontext_t` has its stack's start and size at the same places on x86-64 and AArch64.
define void @ts_start_fibres() {
entry:
  %count = load i64, $threads
  %stacks = load ptr, $stacks
  %bytes = load i64, $stack_bytes
  call i32 @getcontext(ptr @context)
  br label %next
next:
  %n = phi i64 [0, %entry], [%following, %next]
  %one = call ptr @thread(i64 %n)
  store <4 x i64> zeroinitializer, ptr %one, align 8
  store i64 %n, $thread
  %before = mul i64 %n, %bytes
  %stack = getelementptr i8, ptr %stacks, i64 %before
  %start = getelementptr i8, ptr @context, i64 16
  store ptr %stack, ptr %start
  %size = getelementptr i8, ptr @context, i64 32
  store i64 %bytes, ptr %size
  call void (ptr, ptr, i32, ...) @makecontext(ptr @context, ptr @fibre, i32 0)
  call void @switch(ptr @scheduler, ptr null)
  %following = add i64 %n, 1
  %more = icmp slt i64 %following, %count
  br i1 %more, label %next, label %done
done:
  ret void
}

; Whether thread `n` has stopped where thread `like` has. If not, that is the problem.
define internal i1 @in_step(i64 %n, i64 %like) {
  %one = call ptr @thread(i64 %n)
  %other = call ptr @thread(i64 %like)
  %here = load i64, ptr %one
  %there = load i64, ptr %other
  %same = icmp eq i64 %here, %there
  br i1 %same, label %done, label %apart
apart:
  store i64 $DIVERGENT, $problem
  store i64 %n, $thread
  store i64 %like, $other
  br label %done
done:
  ret i1 %same
}

; Runs a warp to its next barrier or its end. False if there is a problem.
define internal i1 @run_warp(i64 %first) {
entry:
  %count = load i64, $threads
  %full = add i64 %first, 32
  %end = call i64 @llvm.smin(i64 %full, i64 %count)
  br label %resume
resume:
  %n = phi i64 [%first, %entry], [%following, %agrees], [%first, %stopped], [%n, %interpret]
  store i64 %n, $thread
  %one = call ptr @thread(i64 %n)
  %context = getelementptr %Thread, ptr %one, i64 0, i32 4
  call void @switch(ptr @scheduler, ptr %context)
  %problem = load i64, $problem
  %well = icmp eq i64 %problem, 0
  br i1 %well, label %sort, label %failed
sort:
  %reason = getelementptr %Thread, ptr %one, i64 0, i32 1
  %awaited = load i64, ptr %reason
  %asks = icmp eq i64 %awaited, 2
  br i1 %asks, label %interpret, label %compare
interpret:
  ; Python runs here and not in the fibre, whose stack is too small for it.
  %interpreter = load ptr, $interpreter
  %done_well = call i32 %interpreter()
  %goes_well = icmp ne i32 %done_well, 0
  br i1 %goes_well, label %resume, label %failed
compare:
  %same = call i1 @in_step(i64 %n, i64 %first)
  br i1 %same, label %agrees, label %failed
agrees:
  %following = add i64 %n, 1
  %more = icmp slt i64 %following, %end
  br i1 %more, label %resume, label %stopped
stopped:
  %round = load i64, $round
  %next_round = add i64 %round, 1
  store i64 %next_round, $round
  %goes_on = icmp ne i64 %awaited, 0
  br i1 %goes_on, label %resume, label %done
done:
  ret i1 true
failed:
  ret i1 false
}

define void @ts_run_block() {
entry:
  %count = load i64, $threads
  %start = load i64, $epoch
  store i64 %start, $block_epoch
  br label %warp
warp:
  %first = phi i64 [0, %entry], [%following, %agrees], [0, %met]
  %well = call i1 @run_warp(i64 %first)
  br i1 %well, label %compare, label %done
compare:
  %same = call i1 @in_step(i64 %first, i64 0)
  br i1 %same, label %agrees, label %done
agrees:
  %following = add i64 %first, 32
  %more = icmp slt i64 %following, %count
  br i1 %more, label %warp, label %met
met:
  %epoch = load i64, $epoch
  %next_epoch = add i64 %epoch, 1
  store i64 %next_epoch, $epoch
  %one = call ptr @thread(i64 0)
  %site = load i64, ptr %one
  %ended = icmp slt i64 %site, 0
  br i1 %ended, label %done, label %warp
done:
  ret void
}

define void @ts_meet(i32 %site) {
  %me = call ptr @current()
  %wide = sext i32 %site to i64
  store i64 %wide, ptr %me
  ret void
}

define void @ts_access(i32 %site, i1 %active, ptr %start, ptr %address) {
entry:
  br i1 %active, label %bounds, label %done
bounds:
  %number = zext i32 %site to i64
  %sites = load ptr, $sites
  %at = getelementptr %Site, ptr %sites, i64 %number
  %facts = load %Site, ptr %at
  %kind = extractvalue %Site %facts, 0
  %bytes = extractvalue %Site %facts, 1
  %width = extractvalue %Site %facts, 2
  %element_bits = extractvalue %Site %facts, 3
  %cells = extractvalue %Site %facts, 4
  %is_shared = extractvalue %Site %facts, 5
  %tensor = extractvalue %Site %facts, 6
  %from = ptrtoint ptr %start to i64
  %to = ptrtoint ptr %address to i64
  %offset = sub i64 %to, %from
  store i64 %number, $site
  store i64 %offset, $offset
  %end = add i64 %offset, %width
  %below = icmp slt i64 %offset, 0
  %above = icmp sgt i64 %end, %bytes
  %outside = or i1 %below, %above
  br i1 %outside, label %out_of_bounds, label %alignment
out_of_bounds:
  call void @fail(i64 $OUT_OF_BOUNDS, i32 0)
  unreachable
alignment:
  %low_bits = sub i64 %width, 1
  %odd = and i64 %to, %low_bits
  %aligned = icmp eq i64 %odd, 0
  br i1 %aligned, label %counting, label %misaligned
misaligned:
  call void @fail(i64 $MISALIGNED, i32 0)
  unreachable
counting:
  %logged = load i64, $logged
  %room = load i64, $log_room
  %has_room = icmp slt i64 %logged, %room
  br i1 %has_room, label %note, label %watching
note:
  %log = load ptr, $log
  %entry_at = getelementptr [4 x i64], ptr %log, i64 %logged
  %epoch = load i64, $epoch
  %thread = load i64, $thread
  %e0 = insertvalue [4 x i64] poison, i64 %epoch, 0
  %e1 = insertvalue [4 x i64] %e0, i64 %number, 1
  %e2 = insertvalue [4 x i64] %e1, i64 %thread, 2
  %e3 = insertvalue [4 x i64] %e2, i64 %offset, 3
  store [4 x i64] %e3, ptr %entry_at
  %one_more = add i64 %logged, 1
  store i64 %one_more, $logged
  br label %watching
watching:
  %first = lshr i64 %offset, %element_bits
  %last = lshr i64 %end, %element_bits
  %watched = icmp ne ptr %cells, null
  br i1 %watched, label %element, label %done
element:
  %n = phi i64 [%first, %watching], [%following, %touched]
  %element_offset = shl i64 %n, %element_bits
  store i64 %element_offset, $offset
  %is_global = icmp eq i64 %is_shared, 0
  br i1 %is_global, label %in_global, label %in_shared
in_global:
  %cell = getelementptr %Cell, ptr %cells, i64 %n
  call void @touch(ptr %cell, i64 %kind, i64 0)
  br label %touched
in_shared:
  %room_before = sub i64 %from, ptrtoint (ptr @shared to i64)
  %cells_before = lshr i64 %room_before, %element_bits
  %place = add i64 %cells_before, %n
  %shared_cell = getelementptr %SharedCell, ptr %cells, i64 %place
  call void @touch_shared(ptr %shared_cell, i64 %kind, i64 %tensor)
  call void @touch(ptr %shared_cell, i64 %kind, i64 1)
  br label %touched
touched:
  %following = add i64 %n, 1
  %more = icmp slt i64 %following, %last
  br i1 %more, label %element, label %done
done:
  ret void
}

; The checks that only shared memory needs: of bulk copies, of `wgmma`, and of buffers that share room.
define internal void @touch_shared(ptr %cell, i64 %kind, i64 %tensor) alwaysinline {
entry:
  %last = load %SharedCell, ptr %cell
  %written = extractvalue %SharedCell %last, 0, 0
  %writer = extractvalue %SharedCell %last, 0, 1
  %owner = extractvalue %SharedCell %last, 1
  %stamp = extractvalue %SharedCell %last, 2
  %held = extractvalue %SharedCell %last, 3
  %buffer = trunc i64 %tensor to i32
  %block_epoch = load i32, $block_epoch
  %is_here = icmp sge i32 %written, %block_epoch
  %is_bulk = icmp slt i32 %writer, -1
  %needs_wait = and i1 %is_here, %is_bulk
  br i1 %needs_wait, label %bulk, label %sort
bulk:
  ; The table has, for each mbarrier and warp, how many phases the warp has waited for.
  %table = load ptr, $phases_seen
  %mbarrier = sub i32 -2, %writer
  %thread = load i32, $thread
  %warp = lshr i32 %thread, 5
  %at = getelementptr [32 x i32], ptr %table, i32 %mbarrier, i32 %warp
  %seen = load i32, ptr %at
  %has_come = icmp sgt i32 %seen, %stamp
  br i1 %has_come, label %sort, label %too_early
too_early:
  call void @fail(i64 $IN_FLIGHT, i32 %writer)
  unreachable
sort:
  %writes = icmp sge i64 %kind, $WRITE
  br i1 %writes, label %writing, label %reading
reading:
  %is_own = icmp eq i32 %owner, %buffer
  br i1 %is_own, label %done, label %unwritten
unwritten:
  call void @fail(i64 $UNWRITTEN, i32 0)
  unreachable
writing:
  %is_held = icmp ne i32 %held, 0
  br i1 %is_held, label %still_read, label %note
still_read:
  call void @fail(i64 $STILL_READ, i32 0)
  unreachable
note:
  %me = call ptr @current()
  %is_copy = icmp eq i64 %kind, $COPY
  %which = select i1 %is_copy, i32 0, i32 1
  %counts = getelementptr %Thread, ptr %me, i64 0, i32 3
  %count_at = getelementptr i32, ptr %counts, i32 %which
  %count = load i32, ptr %count_at
  %owner_at = getelementptr %SharedCell, ptr %cell, i64 0, i32 1
  store i32 %buffer, ptr %owner_at
  %stamp_at = getelementptr %SharedCell, ptr %cell, i64 0, i32 2
  store i32 %count, ptr %stamp_at
  br label %done
done:
  ret void
}

; Two threads race if one writes what the other touches in the same epoch, or in another block.
define internal void @touch(ptr %cell, i64 %kind, i64 %is_shared) alwaysinline {
entry:
  %epoch = load i32, $epoch
  %block_epoch = load i32, $block_epoch
  %thread = load i32, $thread
  ; What a warp reads together counts as read by several threads.
  %by_warp = icmp eq i64 %kind, $WARP_READ
  %me = select i1 %by_warp, i32 -1, i32 %thread
  %last = load %Cell, ptr %cell
  %written = extractvalue %Cell %last, 0
  %writer = extractvalue %Cell %last, 1
  %read = extractvalue %Cell %last, 2
  %reader = extractvalue %Cell %last, 3
  %reads_at = getelementptr %Cell, ptr %cell, i64 0, i32 2
  %in_flight = icmp eq i32 %written, -1
  br i1 %in_flight, label %too_early, label %after_write
too_early:
  call void @fail(i64 $IN_FLIGHT, i32 %writer)
  unreachable
after_write:
  %not_here = icmp slt i32 %written, %block_epoch
  %ever = icmp ne i32 %written, 0
  %is_global = icmp eq i64 %is_shared, 0
  %lasts = and i1 %ever, %is_global
  %by_other_block = and i1 %lasts, %not_here
  %written_now = icmp eq i32 %written, %epoch
  %not_mine = icmp ne i32 %writer, %me
  %by_other_thread = and i1 %written_now, %not_mine
  %races = or i1 %by_other_block, %by_other_thread
  br i1 %races, label %write_race, label %sort
write_race:
  %which = select i1 %by_other_block, i64 $OTHER_BLOCK, i64 $AFTER_WRITE
  call void @fail(i64 %which, i32 %writer)
  unreachable
sort:
  %read_now = icmp eq i32 %read, %epoch
  %not_only_me = icmp ne i32 %reader, %me
  %read_by_other = and i1 %read_now, %not_only_me
  %writes = icmp sge i64 %kind, $WRITE
  br i1 %writes, label %writing, label %reading
reading:
  br i1 %not_here, label %unwritten, label %note_read
unwritten:
  call void @fail(i64 $UNWRITTEN, i32 0)
  unreachable
note_read:
  %readers = select i1 %read_by_other, i32 -1, i32 %me
  %r0 = insertvalue {i32, i32} poison, i32 %epoch, 0
  %r1 = insertvalue {i32, i32} %r0, i32 %readers, 1
  store {i32, i32} %r1, ptr %reads_at
  ret void
writing:
  br i1 %read_by_other, label %read_race, label %note_write
read_race:
  call void @fail(i64 $AFTER_READ, i32 %reader)
  unreachable
note_write:
  %is_copy = icmp eq i64 %kind, $COPY
  %when = select i1 %is_copy, i32 -1, i32 %epoch
  %w0 = insertvalue {i32, i32} poison, i32 %when, 0
  %w1 = insertvalue {i32, i32} %w0, i32 %me, 1
  store {i32, i32} %w1, ptr %cell
  br i1 %is_copy, label %queue, label %done
queue:
  %own = call ptr @current()
  %newest = getelementptr %Thread, ptr %own, i64 0, i32 2
  %older = load ptr, ptr %newest
  store ptr %older, ptr %reads_at
  store ptr %cell, ptr %newest
  br label %done
done:
  ret void
}
