; The calls of an export with sizes. code.py adds the tables of its sizes and its arguments.

%Range = type { i64, i64 }  ; least, most
%Form = type { i64, i64 }  ; an argument's rank, and the bytes of one element
%Shape = type { i64, i64, i64, [$most_axes x i64] }  ; as in the header: size, bytes, rank, extents

define i32 @${name}_shapes(ptr %model, ptr %given, ptr %inputs, ptr %outputs) nounwind {
start:
  %sizes = alloca [$size_count x i64]
  %answers = alloca [$answer_count x i64]
  %status = call i32 @ask_about_sizes(ptr %model, ptr %given, ptr %sizes, ptr %answers)
  %accepted = icmp eq i32 %status, $OK
  %first.extents = getelementptr i64, ptr %answers, i64 2
  br i1 %accepted, label %each, label %done
each:
  %n = phi i64 [0, %start], [%n.next, %next]
  %extents = phi ptr [%first.extents, %start], [%extents.next, %next]
  %form.at = getelementptr %Form, ptr @forms, i64 %n
  %form = load %Form, ptr %form.at
  %rank = extractvalue %Form %form, 0
  %is.input = icmp ult i64 %n, $input_count
  %side = select i1 %is.input, ptr %inputs, ptr %outputs
  %wanted = icmp ne ptr %side, null
  br i1 %wanted, label %describe, label %next
describe:
  %among.outputs = sub i64 %n, $input_count
  %position = select i1 %is.input, i64 %n, i64 %among.outputs
  %size = call i64 @element_count(ptr %extents, i64 %rank)
  %item = extractvalue %Form %form, 1
  %bytes = mul i64 %size, %item
  %with.size = insertvalue %Shape zeroinitializer, i64 %size, 0
  %with.bytes = insertvalue %Shape %with.size, i64 %bytes, 1
  %shape = insertvalue %Shape %with.bytes, i64 %rank, 2
  %shape.at = getelementptr %Shape, ptr %side, i64 %position
  store %Shape %shape, ptr %shape.at
  %extents.at = getelementptr %Shape, ptr %shape.at, i64 0, i32 3
  %extents.bytes = mul i64 %rank, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %extents.at, ptr %extents, i64 %extents.bytes, i1 false)
  br label %next
next:
  %extents.next = getelementptr i64, ptr %extents, i64 %rank
  %n.next = add i64 %n, 1
  %more = icmp ult i64 %n.next, $argument_count
  br i1 %more, label %each, label %done
done:
  ret i32 %status
}

define i32 @${name}_run(ptr %model, ptr %given$parameters) nounwind {
start:
  %sizes = alloca [$size_count x i64]
  %answers = alloca [$answer_count x i64]
  %arguments = alloca [$argument_count x %Argument]
  %buffers = alloca { [$buffer_count x ptr], ptr }  ; The last slot points to the sizes.
  %verdict = call i32 @ask_about_sizes(ptr %model, ptr %given, ptr %sizes, ptr %answers)
  %accepted = icmp eq i32 %verdict, $OK
  %first.extents = getelementptr i64, ptr %answers, i64 2
  br i1 %accepted, label %measure, label %refuse.sizes
measure:
  %n = phi i64 [0, %start], [%n.next, %measure]
  %extents = phi ptr [%first.extents, %start], [%extents.next, %measure]
  %form.at = getelementptr %Form, ptr @forms, i64 %n
  %form = load %Form, ptr %form.at
  %rank = extractvalue %Form %form, 0
  %item = extractvalue %Form %form, 1
  %size = call i64 @element_count(ptr %extents, i64 %rank)
  %argument.bytes = mul i64 %size, %item
  %with.bytes = insertvalue %Argument poison, i64 %argument.bytes, 0
  %argument = insertvalue %Argument %with.bytes, i64 %item, 1
  %argument.at = getelementptr %Argument, ptr %arguments, i64 %n
  store %Argument %argument, ptr %argument.at
  %extents.next = getelementptr i64, ptr %extents, i64 %rank
  %n.next = add i64 %n, 1
  %more = icmp ult i64 %n.next, $argument_count
  br i1 %more, label %measure, label %gather
gather:
  %buffers.bytes = mul i64 $buffer_count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %buffers, ptr %model, i64 %buffers.bytes, i1 false)
  $store_parameters
  %sizes.slot = getelementptr ptr, ptr %buffers, i64 $buffer_count
  store ptr %sizes, ptr %sizes.slot
  %usable = call i1 @usable_arguments(ptr %buffers, ptr %arguments)
  br i1 %usable, label %take, label %refuse
take:
  %shared = load i64, ptr %answers
  %private.at = getelementptr i64, ptr %answers, i64 1
  %private = load i64, ptr %private.at
  %bytes = call i64 @scratch_bytes(ptr %model, i64 %shared, i64 %private)
  %arena = call ptr @take_arena(i64 %bytes)
  %status = call i32 @enter(ptr @${name}.entry, ptr %model, ptr %buffers, ptr %arena)
  call void @give_block(ptr %arena)
  ret i32 %status
refuse.sizes:
  ret i32 %verdict
refuse:
  ret i32 $BAD_ARGUMENT
}

; Checks the sizes, and gets the answers of `ts_sizes`. That may use any instruction of the target,
; so it takes an open model to prove the processor fit. The sizes are copied because the kernels
; read them while they run, and the caller's may lie in an output.
define internal i32 @ask_about_sizes(ptr %model, ptr %given, ptr %sizes, ptr %answers) nounwind {
start:
  %no.model = icmp eq ptr %model, null
  %no.sizes = icmp eq ptr %given, null
  %missing = or i1 %no.model, %no.sizes
  br i1 %missing, label %refuse, label %each
each:
  %n = phi i64 [0, %start], [%n.next, %keep]
  %given.at = getelementptr i64, ptr %given, i64 %n
  %size = load i64, ptr %given.at, align 1
  %range.at = getelementptr %Range, ptr @ranges, i64 %n
  %range = load %Range, ptr %range.at
  %least = extractvalue %Range %range, 0
  %most = extractvalue %Range %range, 1
  %too.small = icmp slt i64 %size, %least
  %too.large = icmp sgt i64 %size, %most
  %outside = or i1 %too.small, %too.large
  br i1 %outside, label %out.of.range, label %keep
keep:
  %size.at = getelementptr i64, ptr %sizes, i64 %n
  store i64 %size, ptr %size.at
  %n.next = add i64 %n, 1
  %more = icmp ult i64 %n.next, $size_count
  br i1 %more, label %each, label %ask
ask:
  %refusal = call i64 @${name}.sizes(ptr %sizes, ptr %answers)
  %accepted = icmp eq i64 %refusal, 0
  %is.unfit = icmp eq i64 %refusal, $unfit
  %error = select i1 %is.unfit, i32 $UNFIT_SIZES, i32 $TOO_LARGE
  %status = select i1 %accepted, i32 $OK, i32 %error
  ret i32 %status
out.of.range:
  ret i32 $SIZE_OUT_OF_RANGE
refuse:
  ret i32 $BAD_ARGUMENT
}

define internal i64 @element_count(ptr %extents, i64 %rank) nounwind {
start:
  br label %each
each:
  %axis = phi i64 [0, %start], [%axis.next, %multiply]
  %product = phi i64 [1, %start], [%product.next, %multiply]
  %more = icmp ult i64 %axis, %rank
  br i1 %more, label %multiply, label %done
multiply:
  %extent.at = getelementptr i64, ptr %extents, i64 %axis
  %extent = load i64, ptr %extent.at
  %product.next = mul i64 %product, %extent
  %axis.next = add i64 %axis, 1
  br label %each
done:
  ret i64 %product
}

