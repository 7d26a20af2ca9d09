; Puts a module's kernels on a stream, with this call's addresses. It runs without the GIL.
; The structures are those of launcher.py and queues.py.
;
; A status is 0, or has the number of the driver's function that failed in its upper half and that
; function's error in its lower one.

; Mutex, stream, the arena's address, the fault word's address, whether it is for one capture.
%Queue = type { [64 x i8], ptr, i64, i64, i64 }
; Context, queue, argument count, bases, node count, nodes, executable graph or null, and whether
; a call waits for the fault word.
%Launcher = type { ptr, ptr, i64, ptr, i64, ptr, ptr, i64 }
; The address that the parameters were last computed from, the count of its uses, and those.
%Base = type { i64, i64, ptr }
; A parameter's place, its offset from the base, its node, and a %TensorMap if it is one.
%Use = type { ptr, i64, ptr, ptr }
; Element type, rank, swizzle, shape, strides, box, element strides.
%TensorMap = type { i32, i32, i32, [5 x i64], [5 x i64], [5 x i32], [5 x i32] }
; CUDA_KERNEL_NODE_PARAMS_v2: function, grid, block, shared bytes, parameters and three nulls.
%Params = type { ptr, [3 x i32], [3 x i32], i32, ptr, ptr, ptr, ptr }
; Its parameters, its handle in the graph, and whether the graph has older ones.
%Node = type { %Params, ptr, i64 }

define i64 @ts_submit(ptr %launcher, ptr %addresses, ptr %fault) nounwind {
start:
  store i64 0, ptr %fault
  %current.at = alloca ptr
  store ptr null, ptr %current.at
  call i32 @cuCtxGetCurrent(ptr %current.at)
  %current = load ptr, ptr %current.at
  %context = load ptr, ptr %launcher
  %is.current = icmp eq ptr %current, %context
  br i1 %is.current, label %as.it.is, label %push
as.it.is:
  %direct = call i64 @submit_in_context(ptr %launcher, ptr %addresses, ptr %fault)
  ret i64 %direct
push:
  %push.error = call i32 @cuCtxPushCurrent_v2(ptr %context)
  %is.pushed = icmp eq i32 %push.error, 0
  br i1 %is.pushed, label %pushed, label %fail
pushed:
  %status = call i64 @submit_in_context(ptr %launcher, ptr %addresses, ptr %fault)
  call i32 @cuCtxPopCurrent_v2(ptr %current.at)
  ret i64 %status
fail:
  %failure = call i64 @status(i64 $cuCtxPushCurrent_v2, i32 %push.error)
  ret i64 %failure
}

; A stream that has begun to capture needs memory of that capture's own, which Python provides.
define internal i64 @submit_in_context(ptr %launcher, ptr %addresses, ptr %fault) nounwind {
start:
  %capturing.at = alloca i32
  store i32 0, ptr %capturing.at
  %queue.at = getelementptr %Launcher, ptr %launcher, i64 0, i32 1
  %queue = load ptr, ptr %queue.at
  %stream.at = getelementptr %Queue, ptr %queue, i64 0, i32 1
  %stream = load ptr, ptr %stream.at
  %for.capture.at = getelementptr %Queue, ptr %queue, i64 0, i32 4
  %for.capture.64 = load i64, ptr %for.capture.at
  %for.capture = icmp ne i64 %for.capture.64, 0
  %is.default = icmp eq ptr %stream, null  ; That one cannot be captured.
  %is.known = or i1 %for.capture, %is.default
  br i1 %is.known, label %lock, label %ask
ask:
  %ask.error = call i32 @cuStreamIsCapturing(ptr %stream, ptr %capturing.at)
  %capturing = load i32, ptr %capturing.at
  %either = or i32 %ask.error, %capturing
  %is.plain = icmp eq i32 %either, 0
  br i1 %is.plain, label %lock, label %decline
decline:
  ret i64 $declined
lock:
  call i32 @pthread_mutex_lock(ptr %queue)
  %pointed = call i64 @point_at(ptr %launcher, ptr %queue, ptr %addresses)
  %is.pointed = icmp eq i64 %pointed, 0
  br i1 %is.pointed, label %choose, label %unlock
choose:
  %checks.at = getelementptr %Launcher, ptr %launcher, i64 0, i32 7
  %checks.64 = load i64, ptr %checks.at
  %checks = icmp ne i64 %checks.64, 0
  br i1 %checks, label %checked, label %unchecked
checked:
  %waited = call i64 @launch_and_check(ptr %launcher, ptr %queue, ptr %stream, ptr %fault)
  br label %unlock
unchecked:
  %launched = call i64 @launch(ptr %launcher, ptr %stream)
  br label %unlock
unlock:
  %status = phi i64 [%pointed, %lock], [%waited, %checked], [%launched, %unchecked]
  call i32 @pthread_mutex_unlock(ptr %queue)
  ret i64 %status
}

; The bases are the arguments, then the arena, and last 0, from which fixed addresses count.
define internal i64 @point_at(ptr %launcher, ptr %queue, ptr %addresses) nounwind {
start:
  %count.at = getelementptr %Launcher, ptr %launcher, i64 0, i32 2
  %count = load i64, ptr %count.at
  %bases.at = getelementptr %Launcher, ptr %launcher, i64 0, i32 3
  %bases = load ptr, ptr %bases.at
  br label %each
each:
  %i = phi i64 [0, %start], [%i.next, %argument]
  %base = getelementptr %Base, ptr %bases, i64 %i
  %more = icmp ult i64 %i, %count
  br i1 %more, label %argument, label %arena
argument:
  %address.at = getelementptr i64, ptr %addresses, i64 %i
  %address = load i64, ptr %address.at
  %argument.status = call i64 @move_base(ptr %base, i64 %address)
  %i.next = add i64 %i, 1
  %argument.moved = icmp eq i64 %argument.status, 0
  br i1 %argument.moved, label %each, label %done
arena:
  %arena.at = getelementptr %Queue, ptr %queue, i64 0, i32 2
  %arena.address = load i64, ptr %arena.at
  %arena.status = call i64 @move_base(ptr %base, i64 %arena.address)
  %arena.moved = icmp eq i64 %arena.status, 0
  br i1 %arena.moved, label %fixed, label %done
fixed:
  %origin = getelementptr %Base, ptr %base, i64 1
  %fixed.status = call i64 @move_base(ptr %origin, i64 0)
  br label %done
done:
  %status = phi i64 [%argument.status, %argument], [%arena.status, %arena], [%fixed.status, %fixed]
  ret i64 %status
}

; Computes again the parameters that count from this base, if it has moved.
define internal i64 @move_base(ptr %base, i64 %address) nounwind {
start:
  %old = load i64, ptr %base
  %is.same = icmp eq i64 %old, %address
  br i1 %is.same, label %done, label %begin
begin:
  store i64 $nowhere, ptr %base  ; If a step fails, the next call starts over.
  %count.at = getelementptr %Base, ptr %base, i64 0, i32 1
  %count = load i64, ptr %count.at
  %uses.at = getelementptr %Base, ptr %base, i64 0, i32 2
  %uses = load ptr, ptr %uses.at
  br label %each
each:
  %i = phi i64 [0, %begin], [%i.next, %pointer], [%i.next, %encode]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %one, label %moved
one:
  %use = getelementptr %Use, ptr %uses, i64 %i
  %place = load ptr, ptr %use
  %offset.at = getelementptr %Use, ptr %use, i64 0, i32 1
  %offset = load i64, ptr %offset.at
  %value = add i64 %address, %offset
  %node.at = getelementptr %Use, ptr %use, i64 0, i32 2
  %node = load ptr, ptr %node.at
  %stale.at = getelementptr %Node, ptr %node, i64 0, i32 2
  store i64 1, ptr %stale.at
  %map.at = getelementptr %Use, ptr %use, i64 0, i32 3
  %map = load ptr, ptr %map.at
  %i.next = add i64 %i, 1
  %is.pointer = icmp eq ptr %map, null
  br i1 %is.pointer, label %pointer, label %encode
pointer:
  store i64 %value, ptr %place
  br label %each
encode:
  %status = call i64 @encode(ptr %place, ptr %map, i64 %value)
  %is.encoded = icmp eq i64 %status, 0
  br i1 %is.encoded, label %each, label %fail
fail:
  ret i64 %status
moved:
  store i64 %address, ptr %base
  br label %done
done:
  ret i64 0
}

define internal i64 @encode(ptr %place, ptr %map, i64 %address) nounwind {
  %type = load i32, ptr %map
  %rank.at = getelementptr %TensorMap, ptr %map, i64 0, i32 1
  %rank = load i32, ptr %rank.at
  %swizzle.at = getelementptr %TensorMap, ptr %map, i64 0, i32 2
  %swizzle = load i32, ptr %swizzle.at
  %shape = getelementptr %TensorMap, ptr %map, i64 0, i32 3
  %strides = getelementptr %TensorMap, ptr %map, i64 0, i32 4
  %box = getelementptr %TensorMap, ptr %map, i64 0, i32 5
  %steps = getelementptr %TensorMap, ptr %map, i64 0, i32 6
  %error = call i32 @cuTensorMapEncodeTiled(
    ptr %place, i32 %type, i32 %rank, i64 %address, ptr %shape, ptr %strides, ptr %box, ptr %steps,
    i32 $no_interleave, i32 %swizzle, i32 $l2_promotion, i32 $zero_fill)
  %status = call i64 @status(i64 $cuTensorMapEncodeTiled, i32 %error)
  ret i64 %status
}

; One launch of the graph, whose stale nodes are set first; or, with no graph, one of each kernel.
define internal i64 @launch(ptr %launcher, ptr %stream) nounwind {
start:
  %count.at = getelementptr %Launcher, ptr %launcher, i64 0, i32 4
  %count = load i64, ptr %count.at
  %nodes.at = getelementptr %Launcher, ptr %launcher, i64 0, i32 5
  %nodes = load ptr, ptr %nodes.at
  %graph.at = getelementptr %Launcher, ptr %launcher, i64 0, i32 6
  %graph = load ptr, ptr %graph.at
  %has.graph = icmp ne ptr %graph, null
  br label %each
each:
  %i = phi i64 [0, %start], [%i.next, %alone], [%i.next, %in.graph], [%i.next, %is.set]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %one, label %finish
one:
  %node = getelementptr %Node, ptr %nodes, i64 %i
  %i.next = add i64 %i, 1
  br i1 %has.graph, label %in.graph, label %alone
alone:
  %kernel.status = call i64 @launch_kernel(ptr %node, ptr %stream)
  %is.launched = icmp eq i64 %kernel.status, 0
  br i1 %is.launched, label %each, label %done
in.graph:
  %stale.at = getelementptr %Node, ptr %node, i64 0, i32 2
  %stale = load i64, ptr %stale.at
  %is.fresh = icmp eq i64 %stale, 0
  br i1 %is.fresh, label %each, label %set
set:  ; Launches that are already on the stream keep the parameters that they had.
  %handle.at = getelementptr %Node, ptr %node, i64 0, i32 1
  %handle = load ptr, ptr %handle.at
  %set.error = call i32 @cuGraphExecKernelNodeSetParams_v2(ptr %graph, ptr %handle, ptr %node)
  %set.status = call i64 @status(i64 $cuGraphExecKernelNodeSetParams_v2, i32 %set.error)
  %set.well = icmp eq i64 %set.status, 0
  br i1 %set.well, label %is.set, label %done
is.set:
  store i64 0, ptr %stale.at
  br label %each
finish:
  br i1 %has.graph, label %whole, label %done
whole:
  %graph.error = call i32 @cuGraphLaunch(ptr %graph, ptr %stream)
  %graph.status = call i64 @status(i64 $cuGraphLaunch, i32 %graph.error)
  br label %done
done:
  %status = phi i64
    [%kernel.status, %alone], [%set.status, %set], [0, %finish], [%graph.status, %whole]
  ret i64 %status
}

define internal i64 @launch_kernel(ptr %params, ptr %stream) nounwind {
  %function = load ptr, ptr %params
  %blocks.at = getelementptr %Params, ptr %params, i64 0, i32 1
  %blocks = load i32, ptr %blocks.at
  %threads.at = getelementptr %Params, ptr %params, i64 0, i32 2
  %threads = load i32, ptr %threads.at
  %shared.at = getelementptr %Params, ptr %params, i64 0, i32 3
  %shared = load i32, ptr %shared.at
  %parameters.at = getelementptr %Params, ptr %params, i64 0, i32 4
  %parameters = load ptr, ptr %parameters.at
  %error = call i32 @cuLaunchKernel(
    ptr %function, i32 %blocks, i32 1, i32 1, i32 %threads, i32 1, i32 1, i32 %shared,
    ptr %stream, ptr %parameters, ptr null)
  %status = call i64 @status(i64 $cuLaunchKernel, i32 %error)
  ret i64 %status
}

; Clears the queue's fault word, launches, and waits to copy that word to `fault`.
define internal i64 @launch_and_check(ptr %launcher, ptr %queue, ptr %stream, ptr %fault) nounwind {
start:
  %word.at = getelementptr %Queue, ptr %queue, i64 0, i32 3
  %word = load i64, ptr %word.at
  %clear.error = call i32 @cuMemsetD8Async(i64 %word, i32 0, i64 8, ptr %stream)
  %clear.status = call i64 @status(i64 $cuMemsetD8Async, i32 %clear.error)
  %is.cleared = icmp eq i64 %clear.status, 0
  br i1 %is.cleared, label %run, label %done
run:
  %run.status = call i64 @launch(ptr %launcher, ptr %stream)
  %is.running = icmp eq i64 %run.status, 0
  br i1 %is.running, label %copy, label %done
copy:
  %copy.error = call i32 @cuMemcpyDtoHAsync_v2(ptr %fault, i64 %word, i64 8, ptr %stream)
  %copy.status = call i64 @status(i64 $cuMemcpyDtoHAsync_v2, i32 %copy.error)
  %is.copying = icmp eq i64 %copy.status, 0
  br i1 %is.copying, label %wait, label %done
wait:
  %wait.error = call i32 @cuStreamSynchronize(ptr %stream)
  %wait.status = call i64 @status(i64 $cuStreamSynchronize, i32 %wait.error)
  br label %done
done:
  %status = phi i64
    [%clear.status, %start], [%run.status, %run], [%copy.status, %copy], [%wait.status, %wait]
  ret i64 %status
}

define internal i64 @status(i64 %function, i32 %error) nounwind {
  %lower = zext i32 %error to i64
  %upper = shl i64 %function, 32
  %both = or i64 %upper, %lower
  %is.well = icmp eq i32 %error, 0
  %status = select i1 %is.well, i64 0, i64 %both
  ret i64 %status
}

declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @cuCtxGetCurrent(ptr)
declare i32 @cuCtxPopCurrent_v2(ptr)
declare i32 @cuCtxPushCurrent_v2(ptr)
declare i32 @cuGraphExecKernelNodeSetParams_v2(ptr, ptr, ptr)
declare i32 @cuGraphLaunch(ptr, ptr)
declare i32 @cuLaunchKernel(ptr, i32, i32, i32, i32, i32, i32, i32, ptr, ptr, ptr)
declare i32 @cuMemcpyDtoHAsync_v2(ptr, i64, i64, ptr)
declare i32 @cuMemsetD8Async(i64, i32, i64, ptr)
declare i32 @cuStreamIsCapturing(ptr, ptr)
declare i32 @cuStreamSynchronize(ptr)
declare i32 @cuTensorMapEncodeTiled(ptr, i32, i32, i64, ptr, ptr, ptr, ptr, i32, i32, i32, i32)
