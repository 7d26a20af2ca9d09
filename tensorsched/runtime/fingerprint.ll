; The shapes and types of many arrays as one bytes object, which Python can look up far faster than
; it could visit each array.

; For each item of a tuple, the address of its dtype, its rank and its extents. The result is None
; if any item is no plain ndarray, and null with an exception set if there is no memory.
define ptr @ts_fingerprint(ptr %items) nounwind {
start:
  %count = call i64 @PyTuple_Size(ptr %items)
  %ndarray = call ptr @numpy(i64 2)  ; PyArray_Type
  br label %measure.each
measure.each:
  %i = phi i64 [0, %start], [%i.next, %measure]
  %words = phi i64 [0, %start], [%words.next, %measure]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %test, label %allocate
test:
  %item = call ptr @PyTuple_GetItem(ptr %items, i64 %i)
  %type.at = getelementptr %Array, ptr %item, i64 0, i32 1
  %type = load ptr, ptr %type.at
  %is.array = icmp eq ptr %type, %ndarray
  br i1 %is.array, label %measure, label %refuse
measure:
  %ndim.at = getelementptr %Array, ptr %item, i64 0, i32 3
  %ndim.32 = load i32, ptr %ndim.at
  %ndim = zext i32 %ndim.32 to i64
  %own.words = add i64 %ndim, 2
  %words.next = add i64 %words, %own.words
  %i.next = add i64 %i, 1
  br label %measure.each
refuse:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct

allocate:
  %bytes = mul i64 %words, 8
  %result = call ptr @PyBytes_FromStringAndSize(ptr null, i64 %bytes)
  %no.memory = icmp eq ptr %result, null
  br i1 %no.memory, label %done, label %open
open:
  %first = call ptr @PyBytes_AsString(ptr %result)
  br label %write.each
write.each:
  %j = phi i64 [0, %open], [%j.next, %axes]
  %at = phi ptr [%first, %open], [%extent.to, %axes]
  %unwritten = icmp ult i64 %j, %count
  br i1 %unwritten, label %write, label %done
write:
  %array = call ptr @PyTuple_GetItem(ptr %items, i64 %j)
  %j.next = add i64 %j, 1
  %dtype.at = getelementptr %Array, ptr %array, i64 0, i32 7
  %dtype = load ptr, ptr %dtype.at
  store ptr %dtype, ptr %at, align 1
  %rank.at = getelementptr %Array, ptr %array, i64 0, i32 3
  %rank.32 = load i32, ptr %rank.at
  %rank = zext i32 %rank.32 to i64
  %rank.to = getelementptr i64, ptr %at, i64 1
  store i64 %rank, ptr %rank.to, align 1
  %shape.at = getelementptr %Array, ptr %array, i64 0, i32 4
  %shape = load ptr, ptr %shape.at
  %shape.to = getelementptr i64, ptr %at, i64 2
  br label %axes
axes:
  %axis = phi i64 [0, %write], [%axis.next, %copy]
  %extent.to = getelementptr i64, ptr %shape.to, i64 %axis
  %more.axes = icmp ult i64 %axis, %rank
  br i1 %more.axes, label %copy, label %write.each
copy:
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  %extent = load i64, ptr %extent.at
  store i64 %extent, ptr %extent.to, align 1
  %axis.next = add i64 %axis, 1
  br label %axes
done:
  ret ptr %result
}

declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
