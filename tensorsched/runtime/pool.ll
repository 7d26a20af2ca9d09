; The thread pool. It needs libc alone, and its one entry is @ts_parallel_for.
;
; A region is cut into units, and each thread is dealt a contiguous share of them. A thread takes
; units from the front of its own share and then from the back of the others'. The caller waits
; for claimed units only, so a worker that is asleep or off its core holds nobody up.

; What a kernel is given.
%Pool = type { ptr, i64 }  ; parallel_for, threads

; One thread's place. Seat 0 is the caller's. Chips fetch cache lines in pairs, hence 128 bytes.
;   share:  threads << 48 | end << 24 | begin, in units. With the region's thread count in the
;           word, a worker that is late for one region cannot join a narrower one.
;   ticket: changes when there is a new share
;   asleep: set while the thread may be in a futex wait
;   leave:  set, before a new ticket, to end the thread
%Seat = type { i64, i32, i32, i64, i32, [100 x i8] }  ; share, ticket, asleep, pthread_t, leave

; It stays as it is while any unit is unfinished, so whoever holds a unit may read it.
%Region = type { ptr, ptr, i64, i64 }  ; task, closure, count, units

; All of this belongs to the caller who set `busy`.
;   tick:  when the workers were last placed
;   cores: how many the caller's affinity mask had then
;   mask:  the workers' affinity mask
%Owner = type { i32, i64, i64, i64, [16 x i64] }  ; busy, tick, cores, workers, mask

@seats = internal global [512 x %Seat] zeroinitializer, align 128
@region = internal global %Region zeroinitializer, align 128
@unfinished = internal global i32 0, align 128
@owner = internal global %Owner zeroinitializer, align 128
@watching_forks = internal global i1 false
@worker_name = private constant [12 x i8] c"tensorsched\00"

define void @ts_parallel_for(ptr %pool, ptr %task, ptr %closure, i64 %count) nounwind {
start:
  %limit.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %limit = load i64, ptr %limit.at
  %wanted = call i64 @llvm.umin.i64(i64 %limit, i64 %count)
  %wide = icmp ugt i64 %wanted, 1
  br i1 %wide, label %lock, label %alone
lock:
  %busy = atomicrmw xchg ptr @owner, i32 1 acquire
  %ours = icmp eq i32 %busy, 0
  br i1 %ours, label %staff, label %alone
staff:
  %threads = call i64 @staff(i64 %wanted)
  %helped = icmp ugt i64 %threads, 1
  br i1 %helped, label %describe, label %unlock
unlock:
  store atomic i32 0, ptr @owner release, align 4
  br label %alone
alone:
  call void %task(ptr %closure, i64 0, i64 %count, i64 0)
  ret void
describe:
  %most = mul i64 %threads, 64
  %units = call i64 @llvm.umin.i64(i64 %count, i64 %most)
  store ptr %task, ptr @region
  store ptr %closure, ptr getelementptr (%Region, ptr @region, i64 0, i32 1)
  store i64 %count, ptr getelementptr (%Region, ptr @region, i64 0, i32 2)
  store i64 %units, ptr getelementptr (%Region, ptr @region, i64 0, i32 3)
  %units.32 = trunc i64 %units to i32
  store atomic i32 %units.32, ptr @unfinished monotonic, align 4
  %tag = shl i64 %threads, 48
  br label %deal
deal:  ; Last seat first, so that a worker's children have their tickets before it has.
  %after = phi i64 [%threads, %describe], [%slot, %deal]
  %end = phi i64 [%units, %describe], [%begin, %deal]
  %slot = sub i64 %after, 1
  %scaled = mul i64 %slot, %units
  %begin = udiv i64 %scaled, %threads
  %end.field = shl i64 %end, 24
  %range = or i64 %end.field, %begin
  %share = or i64 %tag, %range
  %seat = getelementptr %Seat, ptr @seats, i64 %slot
  store atomic i64 %share, ptr %seat release, align 8
  %ticket.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %ticket = load atomic i32, ptr %ticket.at monotonic, align 4
  %ticket.next = add i32 %ticket, 1
  store atomic i32 %ticket.next, ptr %ticket.at release, align 4
  %dealt = icmp eq i64 %slot, 0
  br i1 %dealt, label %join, label %deal
join:
  call void @take_part(i64 0)
  br label %check
check:
  %left = load atomic i32, ptr @unfinished acquire, align 4
  %over = icmp eq i32 %left, 0
  br i1 %over, label %done, label %wait
wait:
  call void @await_change(ptr @unfinished, i32 %left, ptr @seats, i64 1000000)
  br label %check
done:
  store atomic i32 0, ptr @owner release, align 4
  ret void
}

define internal ptr @worker(ptr %argument) nounwind {
start:
  %slot = ptrtoint ptr %argument to i64
  %seat = getelementptr %Seat, ptr @seats, i64 %slot
  %ticket.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %leave.at = getelementptr %Seat, ptr %seat, i64 0, i32 4
  call i32 (i32, ...) @prctl(i32 15, ptr @worker_name)  ; PR_SET_NAME
  br label %serve
serve:
  %ticket = load atomic i32, ptr %ticket.at acquire, align 4
  %leave = load atomic i32, ptr %leave.at monotonic, align 4
  %stays = icmp eq i32 %leave, 0
  br i1 %stays, label %work, label %done
work:
  %began = call i64 @nanoseconds(i32 1)
  call void @take_part(i64 %slot)
  %ended = call i64 @nanoseconds(i32 1)
  ; Stay hot for 0.1 ms more than the work took, and 1 ms at most: idling follows the work.
  %worked = sub i64 %ended, %began
  %earned = add i64 %worked, 100000
  %patience = call i64 @llvm.umin.i64(i64 %earned, i64 1000000)
  call void @await_change(ptr %ticket.at, i32 %ticket, ptr %seat, i64 %patience)
  br label %serve
done:
  ret ptr null
}

; Wakes this thread's children in a four-way tree, then runs units until none is unclaimed.
define internal void @take_part(i64 %slot) nounwind {
start:
  %own.seat = getelementptr %Seat, ptr @seats, i64 %slot
  %own.share = load atomic i64, ptr %own.seat acquire, align 8
  %threads = lshr i64 %own.share, 48
  %before.children = shl i64 %slot, 2
  %children.end = add i64 %before.children, 5
  %wake.end = call i64 @llvm.umin.i64(i64 %children.end, i64 %threads)
  fence seq_cst
  br label %children
children:
  %sibling = phi i64 [%before.children, %start], [%child, %wake]
  %child = add i64 %sibling, 1
  %exists = icmp ult i64 %child, %wake.end
  br i1 %exists, label %wake, label %visit
wake:
  %child.seat = getelementptr %Seat, ptr @seats, i64 %child
  %child.ticket = getelementptr %Seat, ptr %child.seat, i64 0, i32 1
  call void @wake(ptr %child.ticket, ptr %child.seat)
  br label %children
visit:
  %step = phi i64 [0, %children], [%step.next, %drain]
  %ran = phi i64 [0, %children], [%ran.next, %drain]
  %more = icmp ult i64 %step, %threads
  br i1 %more, label %drain, label %report
drain:
  %onward = add i64 %slot, %step
  %victim = urem i64 %onward, %threads
  %ran.here = call i64 @drain(i64 %victim, i64 %slot)
  %ran.next = add i64 %ran, %ran.here
  %step.next = add i64 %step, 1
  br label %visit
report:
  %idle = icmp eq i64 %ran, 0
  br i1 %idle, label %done, label %subtract
subtract:
  %ran.32 = trunc i64 %ran to i32
  %left = atomicrmw sub ptr @unfinished, i32 %ran.32 seq_cst
  %last = icmp eq i32 %left, %ran.32
  br i1 %last, label %tell, label %done
tell:
  call void @wake(ptr @unfinished, ptr @seats)
  br label %done
done:
  ret void
}

; Runs what is left of one share, a quarter of the rest at a time, and counts the units.
define internal i64 @drain(i64 %victim, i64 %slot) nounwind {
start:
  %seat = getelementptr %Seat, ptr @seats, i64 %victim
  %own = icmp eq i64 %victim, %slot
  br label %look
look:
  %ran = phi i64 [0, %start], [%ran, %claim], [%ran.next, %run]
  %share = load atomic i64, ptr %seat monotonic, align 8
  %begin = and i64 %share, u0xFFFFFF
  %upper = lshr i64 %share, 24
  %end = and i64 %upper, u0xFFFFFF
  %threads = lshr i64 %share, 48
  %some = icmp ult i64 %begin, %end
  %invited = icmp ult i64 %slot, %threads
  %open = and i1 %some, %invited
  br i1 %open, label %claim, label %done
claim:
  %rest = sub i64 %end, %begin
  %rest.up = add i64 %rest, 3
  %bite = lshr i64 %rest.up, 2
  %bite.field = shl i64 %bite, 24
  %less.front = add i64 %share, %bite
  %less.back = sub i64 %share, %bite.field
  %less = select i1 %own, i64 %less.front, i64 %less.back
  %swap = cmpxchg weak ptr %seat, i64 %share, i64 %less acquire monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %back = sub i64 %end, %bite
  %first = select i1 %own, i64 %begin, i64 %back
  %after = add i64 %first, %bite
  %task = load ptr, ptr @region
  %closure = load ptr, ptr getelementptr (%Region, ptr @region, i64 0, i32 1)
  %count = load i64, ptr getelementptr (%Region, ptr @region, i64 0, i32 2)
  %units = load i64, ptr getelementptr (%Region, ptr @region, i64 0, i32 3)
  %first.scaled = mul i64 %first, %count
  %after.scaled = mul i64 %after, %count
  %from = udiv i64 %first.scaled, %units
  %to = udiv i64 %after.scaled, %units
  call void %task(ptr %closure, i64 %from, i64 %to, i64 %slot)
  %ran.next = add i64 %ran, %bite
  br label %look
done:
  ret i64 %ran
}

; Returns once `word` differs from `seen`. Spins for `patience` nanoseconds, then sleeps.
define internal void @await_change(ptr %word, i32 %seen, ptr %seat, i64 %patience) nounwind {
start:
  %asleep.at = getelementptr %Seat, ptr %seat, i64 0, i32 2
  br label %look
look:
  %spins = phi i8 [0, %start], [0, %yield], [0, %sleep], [%spins.next, %spin]
  %deadline = phi i64 [0, %start], [%due, %yield], [%due, %sleep], [%deadline, %spin]
  %value = load atomic i32, ptr %word acquire, align 4
  %same = icmp eq i32 %value, %seen
  br i1 %same, label %spin, label %done
spin:
  $relax
  %spins.next = add i8 %spins, 1
  %wrapped = icmp eq i8 %spins.next, 0
  br i1 %wrapped, label %clock, label %look
clock:
  %now = call i64 @nanoseconds(i32 1)
  %unset = icmp eq i64 %deadline, 0
  %from.now = add i64 %now, %patience
  %due = select i1 %unset, i64 %from.now, i64 %deadline
  %tired = icmp ugt i64 %now, %due
  br i1 %tired, label %sleep, label %yield
yield:  ; On a crowded machine, someone with real work may be waiting for this core.
  call i32 @sched_yield()
  br label %look
sleep:
  store atomic i32 1, ptr %asleep.at monotonic, align 4
  fence seq_cst
  call i64 (i64, ...) @syscall(i64 $futex, ptr %word, i64 128, i32 %seen, ptr null)  ; WAIT_PRIVATE
  store atomic i32 0, ptr %asleep.at monotonic, align 4
  br label %look
done:
  ret void
}

; Ends the seat's `await_change` on `word`, which has been changed.
define internal void @wake(ptr %word, ptr %seat) nounwind {
start:
  %asleep.at = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %asleep = load atomic i32, ptr %asleep.at seq_cst, align 4
  %awake = icmp eq i32 %asleep, 0
  br i1 %awake, label %done, label %call
call:
  call i64 (i64, ...) @syscall(i64 $futex, ptr %word, i64 129, i64 1)  ; WAKE_PRIVATE
  br label %done
done:
  ret void
}

; How many threads can serve a region that wants `wanted`. Starts the workers that are missing.
define internal i64 @staff(i64 %wanted) nounwind {
start:
  ; CLOCK_MONOTONIC_COARSE steps every few milliseconds, which bounds what placing can cost.
  %tick = call i64 @nanoseconds(i32 6)
  %tick.at = getelementptr %Owner, ptr @owner, i64 0, i32 1
  %tick.last = load i64, ptr %tick.at
  %stale = icmp ne i64 %tick, %tick.last
  br i1 %stale, label %place, label %count
place:
  store i64 %tick, ptr %tick.at
  call void @place_workers()
  br label %count
count:
  %cores = load i64, ptr getelementptr (%Owner, ptr @owner, i64 0, i32 2)
  %allowed = call i64 @llvm.umin.i64(i64 %wanted, i64 %cores)
  br label %check
check:
  %workers = load i64, ptr getelementptr (%Owner, ptr @owner, i64 0, i32 3)
  %present = add i64 %workers, 1
  %short = icmp ult i64 %present, %allowed
  br i1 %short, label %hire, label %enough
hire:
  %started = call i1 @start_worker(i64 %present)
  br i1 %started, label %check, label %make.do
make.do:  ; Lowering `cores` puts off the next attempt until the next tick.
  store i64 %present, ptr getelementptr (%Owner, ptr @owner, i64 0, i32 2)
  ret i64 %present
enough:
  ret i64 %allowed
}

; Gives the workers the caller's affinity mask less the caller's core. Linux likes to wake a thread
; on its waker's core, where it would wait for the very caller it is meant to help.
define internal void @place_workers() nounwind {
start:
  %mask = alloca [16 x i64]
  %cores.at = getelementptr %Owner, ptr @owner, i64 0, i32 2
  ; A mask that cannot be read stays empty, as the kept one starts, and so is never applied.
  call void @llvm.memset.p0.i64(ptr %mask, i8 0, i64 128, i1 false)
  %cores = call i64 @allowed_cores(ptr %mask)
  store i64 %cores, ptr %cores.at
  %cpu = call i32 @sched_getcpu()
  %in.mask = icmp ult i32 %cpu, 1024
  %several = icmp ugt i64 %cores, 1
  %can.spare = and i1 %several, %in.mask
  br i1 %can.spare, label %spare, label %compare
spare:
  %byte.index = lshr i32 %cpu, 3
  %byte.at = getelementptr i8, ptr %mask, i32 %byte.index
  %byte = load i8, ptr %byte.at
  %cpu.8 = trunc i32 %cpu to i8
  %bit.index = and i8 %cpu.8, 7
  %bit = shl i8 1, %bit.index
  %others = xor i8 %bit, -1
  %cleared = and i8 %byte, %others
  store i8 %cleared, ptr %byte.at
  br label %compare
compare:
  %kept = getelementptr %Owner, ptr @owner, i64 0, i32 4
  %differs = call i32 @memcmp(ptr %mask, ptr %kept, i64 128)
  %same = icmp eq i32 %differs, 0
  br i1 %same, label %done, label %keep
keep:
  call void @llvm.memcpy.p0.p0.i64(ptr %kept, ptr %mask, i64 128, i1 false)
  %workers = load i64, ptr getelementptr (%Owner, ptr @owner, i64 0, i32 3)
  br label %each
each:
  %slot = phi i64 [%workers, %keep], [%slot.next, %apply]
  %none = icmp eq i64 %slot, 0
  br i1 %none, label %done, label %apply
apply:
  call void @place_worker(i64 %slot)
  %slot.next = sub i64 %slot, 1
  br label %each
done:
  ret void
}

; Reads the caller's affinity mask and counts its cores, up to the number of seats. If it has more
; than 1,024 bits, `mask` stays as it is.
define internal i64 @allowed_cores(ptr %mask) nounwind {
start:
  %failed = call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)
  %read = icmp eq i32 %failed, 0
  br i1 %read, label %count, label %unknown
count:
  %word = phi i64 [0, %start], [%word.next, %count]
  %sum = phi i64 [0, %start], [%sum.next, %count]
  %bits.at = getelementptr i64, ptr %mask, i64 %word
  %bits = load i64, ptr %bits.at
  %set = call i64 @llvm.ctpop.i64(i64 %bits)
  %sum.next = add i64 %sum, %set
  %word.next = add i64 %word, 1
  %counted = icmp eq i64 %word.next, 16
  br i1 %counted, label %limit, label %count
limit:
  %cores = call i64 @llvm.umin.i64(i64 %sum.next, i64 512)
  ret i64 %cores
unknown:
  ret i64 512
}

define internal void @place_worker(i64 %slot) nounwind {
  %thread.at = getelementptr %Seat, ptr @seats, i64 %slot, i32 3
  %thread = load i64, ptr %thread.at
  %mask = getelementptr %Owner, ptr @owner, i64 0, i32 4
  call i32 @pthread_setaffinity_np(i64 %thread, i64 128, ptr %mask)
  ret void
}

define internal i1 @start_worker(i64 %slot) nounwind {
start:
  %attributes = alloca [16 x i64]
  %all.signals = alloca [16 x i64]
  %own.signals = alloca [16 x i64]
  %watching = load i1, ptr @watching_forks
  br i1 %watching, label %create, label %watch
watch:
  store i1 true, ptr @watching_forks
  $watch_forks
  br label %create
create:
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 4194304)
  ; A thread inherits its signal mask, so it has no moment in which it could take a signal.
  call i32 @sigfillset(ptr %all.signals)
  call i32 @pthread_sigmask(i32 2, ptr %all.signals, ptr %own.signals)  ; SIG_SETMASK
  %thread.at = getelementptr %Seat, ptr @seats, i64 %slot, i32 3
  %argument = inttoptr i64 %slot to ptr
  %failed = call i32 @pthread_create(ptr %thread.at, ptr %attributes, ptr @worker, ptr %argument)
  call i32 @pthread_sigmask(i32 2, ptr %own.signals, ptr null)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %started = icmp eq i32 %failed, 0
  br i1 %started, label %enrol, label %done
enrol:
  store i64 %slot, ptr getelementptr (%Owner, ptr @owner, i64 0, i32 3)
  call void @place_worker(i64 %slot)
  br label %done
done:
  ret i1 %started
}

; Ends the workers, unless a caller is using them. The next region starts new ones.
define internal void @stop_workers() nounwind {
start:
  %workers.at = getelementptr %Owner, ptr @owner, i64 0, i32 3
  %busy = atomicrmw xchg ptr @owner, i32 1 acquire
  %ours = icmp eq i32 %busy, 0
  br i1 %ours, label %each, label %done
each:
  %slot = load i64, ptr %workers.at
  %none = icmp eq i64 %slot, 0
  br i1 %none, label %unlock, label %dismiss
dismiss:
  %seat = getelementptr %Seat, ptr @seats, i64 %slot
  %ticket.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %thread.at = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %leave.at = getelementptr %Seat, ptr %seat, i64 0, i32 4
  store atomic i32 1, ptr %leave.at monotonic, align 4
  atomicrmw add ptr %ticket.at, i32 1 seq_cst
  call void @wake(ptr %ticket.at, ptr %seat)
  %thread = load i64, ptr %thread.at
  call i32 @pthread_join(i64 %thread, ptr null)
  store atomic i32 0, ptr %leave.at monotonic, align 4
  %fewer = sub i64 %slot, 1
  store i64 %fewer, ptr %workers.at
  br label %each
unlock:
  store atomic i32 0, ptr @owner release, align 4
  br label %done
done:
  ret void
}

; A forked child has no workers, and none of the callers that were inside a region.
define internal void @forget_workers() nounwind {
  %workers = load i64, ptr getelementptr (%Owner, ptr @owner, i64 0, i32 3)
  %used = add i64 %workers, 1
  %seats.bytes = mul i64 %used, 128
  %owner.bytes = ptrtoint ptr getelementptr (%Owner, ptr null, i64 1) to i64
  call void @llvm.memset.p0.i64(ptr @seats, i8 0, i64 %seats.bytes, i1 false)
  call void @llvm.memset.p0.i64(ptr @owner, i8 0, i64 %owner.bytes, i1 false)
  ret void
}

; Clock 1 is CLOCK_MONOTONIC.
define internal i64 @nanoseconds(i32 %clock) nounwind {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}

declare i32 @__register_atfork(ptr, ptr, ptr, ptr)
declare i32 @clock_gettime(i32, ptr)
declare i32 @memcmp(ptr, ptr, i64)
declare i32 @prctl(i32, ...)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_setaffinity_np(i64, i64, ptr)
declare i32 @pthread_sigmask(i32, ptr, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_getcpu()
declare i32 @sched_yield()
declare i32 @sigfillset(ptr)
declare i64 @syscall(i64, ...)
