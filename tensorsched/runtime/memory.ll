; Memory for outputs and arenas: aligned to 64 bytes, on huge pages where large, and recycled.
; malloc hands large blocks back to the system, and touching them again costs a fault a page.

; Stands just before each block.
%Header = type { ptr, i64 }  ; what malloc gave, capacity

; Blocks that were given back, the oldest first.
@spares = internal global [1024 x ptr] zeroinitializer
@spare_count = internal global i64 0
@spare_bytes = internal global i64 0
; How many large blocks are in use, and the most that ever were. So many spares may be kept, but at
; least 64, since a training step gives back hundreds of arrays and takes the same ones again.
@blocks_in_use = internal global i64 0
@most_in_use = internal global i64 63
; Nobody waits for this lock: whoever finds it taken does without the spares.
@spares_busy = internal global i32 0

; A block of at least `bytes`, or null. It may be held for long, so it wastes a quarter at most.
define internal ptr @take_block(i64 %bytes) nounwind {
  %block = call ptr @take_spare_or_new(i64 %bytes, i1 false)
  ret ptr %block
}

; An arena is soon given back, so any larger spare serves. One that outgrows all spares replaces
; them. Calls of many sizes thus keep one arena for each calling thread, not one for each size.
define internal ptr @take_arena(i64 %bytes) nounwind {
  %block = call ptr @take_spare_or_new(i64 %bytes, i1 true)
  ret ptr %block
}

define internal ptr @take_spare_or_new(i64 %bytes, i1 %is.arena) nounwind {
start:
  %large = icmp uge i64 %bytes, $recycle_from
  br i1 %large, label %lock, label %fresh
lock:
  %others = atomicrmw add ptr @blocks_in_use, i64 1 monotonic
  %most.before = atomicrmw max ptr @most_in_use, i64 %others monotonic
  %locked = call i1 @lock_spares()
  br i1 %locked, label %search, label %fresh
search:
  %count = load i64, ptr @spare_count
  %quarter = lshr i64 %bytes, 2
  %slack = select i1 %is.arena, i64 $spare_limit, i64 %quarter
  br label %next
next:  ; The newest first, since it may still be in the cache.
  %after = phi i64 [%count, %search], [%index, %try]
  %exhausted = icmp eq i64 %after, 0
  br i1 %exhausted, label %miss, label %try
try:
  %index = sub i64 %after, 1
  %spare.at = getelementptr ptr, ptr @spares, i64 %index
  %spare = load ptr, ptr %spare.at
  %capacity = call i64 @capacity(ptr %spare)
  %excess = sub i64 %capacity, %bytes
  %fits = icmp ule i64 %excess, %slack
  br i1 %fits, label %hit, label %next
hit:
  call ptr @remove_spare(i64 %index)
  call void @unlock_spares()
  ret ptr %spare
miss:
  br i1 %is.arena, label %make.room, label %allocate
allocate:  ; With a little to spare, the block serves again for a result that grows call by call.
  %sixteenth = lshr i64 %bytes, 4
  %roomy = call i64 @llvm.uadd.sat.i64(i64 %bytes, i64 %sixteenth)
  %is.small = icmp ult i64 %roomy, $huge_page
  %wanted = select i1 %is.small, i64 %roomy, i64 %bytes
  %block = call ptr @allocate_block(i64 %wanted)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %make.room, label %allocated
allocated:
  call void @unlock_spares()
  ret ptr %block
make.room:
  call void @trim_spares(i64 0, i64 0)
  call void @unlock_spares()
  br label %fresh
fresh:
  %unrecycled = call ptr @allocate_block(i64 %bytes)
  ret ptr %unrecycled
}

define internal void @give_block(ptr %block) nounwind {
start:
  %none = icmp eq ptr %block, null
  br i1 %none, label %done, label %weigh
weigh:
  %capacity = call i64 @capacity(ptr %block)
  %large = icmp uge i64 %capacity, $recycle_from
  %bounded = icmp ule i64 %capacity, $spare_limit
  %counted = zext i1 %large to i64
  %in.use = atomicrmw sub ptr @blocks_in_use, i64 %counted monotonic
  %worth = and i1 %large, %bounded
  br i1 %worth, label %lock, label %free
lock:
  %locked = call i1 @lock_spares()
  br i1 %locked, label %keep, label %free
keep:
  %room = sub i64 $spare_limit, %capacity
  %most = load atomic i64, ptr @most_in_use monotonic, align 8
  %slots = call i64 @llvm.umin.i64(i64 %most, i64 1023)
  call void @trim_spares(i64 %slots, i64 %room)
  %count = load i64, ptr @spare_count
  %end = getelementptr ptr, ptr @spares, i64 %count
  store ptr %block, ptr %end
  %count.next = add i64 %count, 1
  store i64 %count.next, ptr @spare_count
  %held = load i64, ptr @spare_bytes
  %held.next = add i64 %held, %capacity
  store i64 %held.next, ptr @spare_bytes
  call void @unlock_spares()
  br label %done
free:
  call void @free_block(ptr %block)
  br label %done
done:
  ret void
}

; Frees the oldest spares until no more than `most` are left, holding no more than `bytes`.
define internal void @trim_spares(i64 %most, i64 %bytes) nounwind {
start:
  br label %check
check:
  %count = load i64, ptr @spare_count
  %held = load i64, ptr @spare_bytes
  %many = icmp ugt i64 %count, %most
  %heavy = icmp ugt i64 %held, %bytes
  %over = or i1 %many, %heavy
  br i1 %over, label %evict, label %done
evict:
  %oldest = call ptr @remove_spare(i64 0)
  call void @free_block(ptr %oldest)
  br label %check
done:
  ret void
}

define internal ptr @remove_spare(i64 %index) nounwind {
  %at = getelementptr ptr, ptr @spares, i64 %index
  %block = load ptr, ptr %at
  %count = load i64, ptr @spare_count
  %count.next = sub i64 %count, 1
  store i64 %count.next, ptr @spare_count
  %newer = getelementptr ptr, ptr %at, i64 1
  %newer.count = sub i64 %count.next, %index
  %newer.bytes = mul i64 %newer.count, 8
  call void @llvm.memmove.p0.p0.i64(ptr %at, ptr %newer, i64 %newer.bytes, i1 false)
  %capacity = call i64 @capacity(ptr %block)
  %held = load i64, ptr @spare_bytes
  %held.next = sub i64 %held, %capacity
  store i64 %held.next, ptr @spare_bytes
  ret ptr %block
}

define internal ptr @allocate_block(i64 %bytes) nounwind {
start:
  %huge = icmp uge i64 %bytes, $huge_page
  %alignment = select i1 %huge, i64 $huge_page, i64 64
  %margin = add i64 %alignment, 15
  %total = call i64 @llvm.uadd.sat.i64(i64 %bytes, i64 %margin)
  %raw = call ptr @malloc(i64 %total)
  %failed = icmp eq ptr %raw, null
  br i1 %failed, label %fail, label %align
fail:
  ret ptr null
align:
  %beyond = getelementptr i8, ptr %raw, i64 %margin
  %mask = sub i64 0, %alignment
  %block = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 %mask)
  %raw.at = getelementptr %Header, ptr %block, i64 -1, i32 0
  %capacity.at = getelementptr %Header, ptr %block, i64 -1, i32 1
  store ptr %raw, ptr %raw.at
  store i64 %bytes, ptr %capacity.at
  br i1 %huge, label %advise, label %done
advise:
  call i32 @madvise(ptr %block, i64 %bytes, i32 14)  ; MADV_HUGEPAGE
  br label %done
done:
  ret ptr %block
}

define internal void @free_block(ptr %block) nounwind {
  %raw.at = getelementptr %Header, ptr %block, i64 -1, i32 0
  %raw = load ptr, ptr %raw.at
  call void @free(ptr %raw)
  ret void
}

define internal i64 @capacity(ptr %block) nounwind {
  %at = getelementptr %Header, ptr %block, i64 -1, i32 1
  %capacity = load i64, ptr %at
  ret i64 %capacity
}

define internal i1 @lock_spares() nounwind {
  %busy = atomicrmw xchg ptr @spares_busy, i32 1 acquire
  %locked = icmp eq i32 %busy, 0
  ret i1 %locked
}

define internal void @unlock_spares() nounwind {
  store atomic i32 0, ptr @spares_busy release, align 4
  ret void
}

declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare ptr @malloc(i64)
