; The functions that every export's header has. code.py adds the kernels, the tables that describe
; them, and the call from fixed_run.ll or sized_run.ll.

; The slots of inputs and outputs in `buffers` stay null. `load` reads that array too.
%Model = type { [$buffer_count x ptr], ptr, i64 }  ; buffers, kept block, threads
%Place = type { i1, i64 }  ; whether in the block that only the setup reads, offset
%Argument = type { i64, i64 }  ; bytes, alignment
%Probe = type { i32, i32, i32, i32, ptr }  ; as in features.py, then the message

@open_models = internal global i64 0

define i32 @${name}_open(ptr %result, ptr %path, i32 %threads) nounwind {
start:
  %nowhere = icmp eq ptr %result, null
  br i1 %nowhere, label %refuse, label %clear
clear:
  store ptr null, ptr %result
  %negative = icmp slt i32 %threads, 0
  br i1 %negative, label %refuse, label %ask
ask:
  %lack = call ptr @lacking()
  %able = icmp eq ptr %lack, null
  br i1 %able, label %allocate, label %unable
allocate:
  %model.bytes = ptrtoint ptr getelementptr (%Model, ptr null, i64 1) to i64
  %model = call ptr @calloc(i64 1, i64 %model.bytes)
  %no.model = icmp eq ptr %model, null
  br i1 %no.model, label %starve, label %fill
fill:
  atomicrmw add ptr @open_models, i64 1 seq_cst
  call void @count_threads(ptr %model, i32 %threads)
  %status = call i32 @fill_model(ptr %model, ptr %path)
  %filled = icmp eq i32 %status, $OK
  br i1 %filled, label %done, label %undo
done:
  store ptr %model, ptr %result
  ret i32 $OK
undo:
  call void @${name}_close(ptr %model)
  ret i32 %status
refuse:
  ret i32 $BAD_ARGUMENT
unable:
  ret i32 $UNSUPPORTED_CPU
starve:
  ret i32 $NO_MEMORY
}

; The last model to close takes the workers and the spare arenas with it. If either is in use,
; another model has been opened since, whose turn will come.
define void @${name}_close(ptr %model) nounwind {
start:
  %none = icmp eq ptr %model, null
  br i1 %none, label %done, label %free
free:
  %kept.at = getelementptr %Model, ptr %model, i64 0, i32 1
  %kept = load ptr, ptr %kept.at
  call void @free_any_block(ptr %kept)
  call void @free(ptr %model)
  %before = atomicrmw sub ptr @open_models, i64 1 seq_cst
  %last = icmp eq i64 %before, 1
  br i1 %last, label %stop, label %done
stop:
  call void @stop_workers()
  %locked = call i1 @lock_spares()
  br i1 %locked, label %trim, label %done
trim:
  call void @trim_spares(i64 0, i64 0)
  call void @unlock_spares()
  br label %done
done:
  ret void
}

define ptr @${name}_message(i32 %status) nounwind {
start:
  %is.lack = icmp eq i32 %status, $UNSUPPORTED_CPU
  br i1 %is.lack, label %ask, label %look.up
ask:
  %lack = call ptr @lacking()
  %able = icmp eq ptr %lack, null
  br i1 %able, label %look.up, label %name.it
name.it:
  ret ptr %lack
look.up:  ; Each table ends with the message for a number that is no status.
  %is.fault = icmp uge i32 %status, $BAD_INDEX
  %fault = sub i32 %status, $BAD_INDEX
  %table = select i1 %is.fault, ptr @fault_messages, ptr @status_messages
  %number = select i1 %is.fault, i32 %fault, i32 %status
  %count = select i1 %is.fault, i32 $fault_count, i32 $status_count
  %row = call i32 @llvm.umin.i32(i32 %number, i32 %count)
  %message.at = getelementptr ptr, ptr %table, i32 %row
  %message = load ptr, ptr %message.at
  ret ptr %message
}

; The message about the first thing that the kernels need and this machine lacks, or null.
define internal ptr @lacking() noinline nounwind {
start:
  br label %each
each:
  %n = phi i64 [0, %start], [%n.next, %ask]
  %more = icmp ult i64 %n, $probe_count
  br i1 %more, label %ask, label %nothing
ask:
  %probe.at = getelementptr %Probe, ptr @probes, i64 %n
  %probe = load %Probe, ptr %probe.at
  %leaf = extractvalue %Probe %probe, 0
  %subleaf = extractvalue %Probe %probe, 1
  %register = extractvalue %Probe %probe, 2
  %mask = extractvalue %Probe %probe, 3
  %bits = call i32 @capabilities(i32 %leaf, i32 %subleaf, i32 %register)
  %found = and i32 %bits, %mask
  %present = icmp eq i32 %found, %mask
  %n.next = add i64 %n, 1
  br i1 %present, label %each, label %missing
missing:
  %message = extractvalue %Probe %probe, 4
  ret ptr %message
nothing:
  ret ptr null
}

; With 0 threads asked for, one for each core of the affinity mask.
define internal void @count_threads(ptr %model, i32 %asked) nounwind {
  %mask = alloca [16 x i64]
  %cores = call i64 @allowed_cores(ptr %mask)
  %asked.64 = zext i32 %asked to i64
  %unset = icmp eq i32 %asked, 0
  %wanted = select i1 %unset, i64 %cores, i64 %asked.64
  %threads = call i64 @llvm.umin.i64(i64 %wanted, i64 512)
  %threads.at = getelementptr %Model, ptr %model, i64 0, i32 2
  store i64 %threads, ptr %threads.at
  ret void
}

; The size of an arena, given the bytes that all threads share and those of each.
define internal i64 @scratch_bytes(ptr %model, i64 %shared, i64 %private) nounwind {
  %threads.at = getelementptr %Model, ptr %model, i64 0, i32 2
  %threads = load i64, ptr %threads.at
  %shared.bounded = call i64 @llvm.umin.i64(i64 %shared, i64 $most_bytes)
  %private.bounded = call i64 @llvm.umin.i64(i64 %private, i64 $most_bytes)
  %all.private = mul i64 %threads, %private.bounded
  %needed = add i64 %all.private, %shared.bounded
  %negated = sub i64 0, %needed
  %rest = urem i64 %negated, $huge_page
  %large = icmp uge i64 %needed, $large_arena
  %padding = select i1 %large, i64 %rest, i64 0
  %bytes = add i64 %needed, %padding
  ret i64 %bytes
}

; Reads the weights and works out what is derived from them. What only that reads is then freed.
define internal i32 @fill_model(ptr %model, ptr %path) nounwind {
start:
  %kept = call ptr @allocate_block(i64 $held_bytes)
  %kept.at = getelementptr %Model, ptr %model, i64 0, i32 1
  store ptr %kept, ptr %kept.at
  %setup_only = call ptr @allocate_block(i64 $setup_only_bytes)
  %no.kept = icmp eq ptr %kept, null
  %no.setup_only = icmp eq ptr %setup_only, null
  %starved = or i1 %no.kept, %no.setup_only
  br i1 %starved, label %done, label %each
each:
  %n = phi i64 [0, %start], [%n.next, %point]
  %slot = add i64 %n, $argument_count
  %more = icmp ult i64 %slot, $buffer_count
  br i1 %more, label %point, label %placed
point:
  %place.at = getelementptr %Place, ptr @places, i64 %n
  %place = load %Place, ptr %place.at
  %is.setup_only = extractvalue %Place %place, 0
  %offset = extractvalue %Place %place, 1
  %block = select i1 %is.setup_only, ptr %setup_only, ptr %kept
  %buffer = getelementptr i8, ptr %block, i64 %offset
  %buffer.at = getelementptr ptr, ptr %model, i64 %slot
  store ptr %buffer, ptr %buffer.at
  %n.next = add i64 %n, 1
  br label %each
placed:
  br i1 $has_weights, label %read, label %derive
read:
  %verdict = call i32 @read_weights(ptr %path, ptr %kept, ptr %setup_only)
  %accepted = icmp eq i32 %verdict, $OK
  br i1 %accepted, label %derive, label %done
derive:  ; This arena is not kept for the calls, which may touch far less of it.
  %bytes = call i64 @scratch_bytes(ptr %model, i64 $arena_bytes, i64 $thread_bytes)
  %arena = call ptr @allocate_block(i64 %bytes)
  %outcome = call i32 @enter(ptr @ts_setup, ptr %model, ptr %model, ptr %arena)
  call void @free_any_block(ptr %arena)
  br label %done
done:
  %status = phi i32 [$NO_MEMORY, %start], [%verdict, %read], [%outcome, %derive]
  call void @free_any_block(ptr %setup_only)
  ret i32 %status
}

define internal i32 @enter(ptr %entry, ptr %model, ptr %buffers, ptr %arena) nounwind {
start:
  %pool = alloca %Pool
  %starved = icmp eq ptr %arena, null
  br i1 %starved, label %starve, label %go
go:
  %threads.at = getelementptr %Model, ptr %model, i64 0, i32 2
  %threads = load i64, ptr %threads.at
  %limit.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  store ptr @ts_parallel_for, ptr %pool
  store i64 %threads, ptr %limit.at
  %word = call i64 %entry(ptr %buffers, ptr %arena, ptr %pool)
  %number = lshr i64 %word, $fault_index_bits
  %number.32 = trunc i64 %number to i32
  %from.zero = sub i32 %number.32, 1
  %fault = add i32 %from.zero, $BAD_INDEX
  %sound = icmp eq i64 %word, 0
  %status = select i1 %sound, i32 $OK, i32 %fault
  ret i32 %status
starve:
  ret i32 $NO_MEMORY
}

; Whether each argument with any bytes is there and aligned, and each output overlaps no other.
define internal i1 @usable_arguments(ptr %buffers, ptr %arguments) nounwind {
start:
  br label %each
each:
  %n = phi i64 [0, %start], [%n.next, %pick], [%n.next, %each.rival]
  %more = icmp ult i64 %n, $argument_count
  br i1 %more, label %pick, label %yes
pick:
  %begin.at = getelementptr i64, ptr %buffers, i64 %n
  %begin = load i64, ptr %begin.at
  %argument.at = getelementptr %Argument, ptr %arguments, i64 %n
  %argument = load %Argument, ptr %argument.at
  %bytes = extractvalue %Argument %argument, 0
  %n.next = add i64 %n, 1
  %empty = icmp eq i64 %bytes, 0
  br i1 %empty, label %each, label %look
look:
  %end = add i64 %begin, %bytes
  %alignment = extractvalue %Argument %argument, 1
  %low.bits = sub i64 %alignment, 1
  %excess = and i64 %begin, %low.bits
  %aligned = icmp eq i64 %excess, 0
  %given = icmp ne i64 %begin, 0
  %fine = and i1 %given, %aligned
  %is.output = icmp uge i64 %n, $input_count
  %rivals = select i1 %is.output, i64 %n, i64 0
  br i1 %fine, label %each.rival, label %no
each.rival:
  %rival = phi i64 [0, %look], [%rival.next, %compare]
  %more.rivals = icmp ult i64 %rival, %rivals
  br i1 %more.rivals, label %compare, label %each
compare:
  %rival.begin.at = getelementptr i64, ptr %buffers, i64 %rival
  %rival.begin = load i64, ptr %rival.begin.at
  %rival.bytes.at = getelementptr %Argument, ptr %arguments, i64 %rival
  %rival.bytes = load i64, ptr %rival.bytes.at
  %rival.end = add i64 %rival.begin, %rival.bytes
  %from = call i64 @llvm.umax.i64(i64 %begin, i64 %rival.begin)
  %to = call i64 @llvm.umin.i64(i64 %end, i64 %rival.end)
  %shared = icmp ult i64 %from, %to
  %rival.next = add i64 %rival, 1
  br i1 %shared, label %no, label %each.rival
yes:
  ret i1 true
no:
  ret i1 false
}

define internal void @free_any_block(ptr %block) nounwind {
start:
  %none = icmp eq ptr %block, null
  br i1 %none, label %done, label %free
free:
  call void @free_block(ptr %block)
  br label %done
done:
  ret void
}

declare ptr @calloc(i64, i64)
