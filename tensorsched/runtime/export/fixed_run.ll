; The call of an export with fixed shapes. code.py adds the table of its arguments.

define i32 @${name}_run(ptr %model$parameters) nounwind {
start:
  %buffers = alloca [$buffer_count x ptr]
  %no.model = icmp eq ptr %model, null
  br i1 %no.model, label %refuse, label %gather
gather:
  %buffers.bytes = mul i64 $buffer_count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %buffers, ptr %model, i64 %buffers.bytes, i1 false)
  $store_parameters
  %usable = call i1 @usable_arguments(ptr %buffers, ptr @arguments)
  br i1 %usable, label %take, label %refuse
take:
  %bytes = call i64 @scratch_bytes(ptr %model, i64 $arena_bytes, i64 $thread_bytes)
  %arena = call ptr @take_arena(i64 %bytes)
  %status = call i32 @enter(ptr @${name}.entry, ptr %model, ptr %buffers, ptr %arena)
  call void @give_block(ptr %arena)
  ret i32 %status
refuse:
  ret i32 $BAD_ARGUMENT
}

