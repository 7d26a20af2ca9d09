; The call of a kernel with sizes. It reads them from the arguments, makes a plan for them on the
; stack, and goes on as a fixed kernel's call does. That also compares the other extents.

; `_Source` in entry.py.
%Source = type { i64, i64, i64, i64 }  ; argument, axis, least, most

define internal ptr @call_with_sizes(ptr %state, ptr %general, ptr %args, ptr %keywords) nounwind {
start:
  %whole = load %Plan, ptr %general
  %inputs = extractvalue %Plan %whole, 2
  %outputs = extractvalue %Plan %whole, 3
  %slots = extractvalue %Plan %whole, 5
  %general.buffers = extractvalue %Plan %whole, 6
  %general.layouts = extractvalue %Plan %whole, 7
  %threads = extractvalue %Plan %whole, 8, 1
  %sizing = extractvalue %Plan %whole, 9
  %count = extractvalue %Plan %whole, 10
  %sources = extractvalue %Plan %whole, 11
  %answer.count = extractvalue %Plan %whole, 12
  %passed = add i64 %inputs, %outputs
  %plan = alloca %Plan
  %sizes = alloca i64, i64 %count
  %answers = alloca i64, i64 %answer.count
  %layouts = alloca %Layout, i64 %passed
  %buffers = alloca ptr, i64 %slots
  %given = call i64 @PyTuple_Size(ptr %args)
  %count.right = icmp eq i64 %given, %inputs
  br i1 %count.right, label %read, label %fall.back

read:
  %s = phi i64 [0, %start], [%s.next, %keep]
  %source.at = getelementptr %Source, ptr %sources, i64 %s
  %source = load %Source, ptr %source.at
  %argument = extractvalue %Source %source, 0
  %axis = extractvalue %Source %source, 1
  %least = extractvalue %Source %source, 2
  %most = extractvalue %Source %source, 3
  %array = call ptr @PyTuple_GetItem(ptr %args, i64 %argument)
  %size = call i64 @array_extent(ptr %array, i64 %axis)
  %too.small = icmp slt i64 %size, %least
  %too.large = icmp sgt i64 %size, %most
  %outside = or i1 %too.small, %too.large
  br i1 %outside, label %fall.back, label %keep
keep:
  %size.at = getelementptr i64, ptr %sizes, i64 %s
  store i64 %size, ptr %size.at
  %s.next = add i64 %s, 1
  %more.sizes = icmp ult i64 %s.next, %count
  br i1 %more.sizes, label %read, label %ask

ask:
  %status = call i64 %sizing(ptr %sizes, ptr %answers)
  %refused = icmp ne i64 %status, 0
  %first.shape = getelementptr i64, ptr %answers, i64 2
  br i1 %refused, label %fall.back, label %lay.out

lay.out:  ; A general layout has the bytes of one element.
  %p = phi i64 [0, %ask], [%p.next, %lay.out]
  %shape = phi ptr [%first.shape, %ask], [%shape.next, %lay.out]
  %general.at = getelementptr %Layout, ptr %general.layouts, i64 %p
  %layout = load %Layout, ptr %general.at
  %rank = extractvalue %Layout %layout, 1
  %item = extractvalue %Layout %layout, 3
  %bytes = call i64 @times_extents(i64 %item, ptr %shape, i64 %rank)
  %shaped = insertvalue %Layout %layout, ptr %shape, 2
  %sized = insertvalue %Layout %shaped, i64 %bytes, 3
  %layout.at = getelementptr %Layout, ptr %layouts, i64 %p
  store %Layout %sized, ptr %layout.at
  %shape.next = getelementptr i64, ptr %shape, i64 %rank
  %p.next = add i64 %p, 1
  %more.layouts = icmp ult i64 %p.next, %passed
  br i1 %more.layouts, label %lay.out, label %go

go:
  %buffers.bytes = mul i64 %slots, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %buffers, ptr %general.buffers, i64 %buffers.bytes, i1 false)
  %last = sub i64 %slots, 1
  %sizes.slot = getelementptr ptr, ptr %buffers, i64 %last
  store ptr %sizes, ptr %sizes.slot
  %shared = load i64, ptr %answers
  %private.at = getelementptr i64, ptr %answers, i64 1
  %private = load i64, ptr %private.at
  %all.private = mul i64 %private, %threads
  %needed = add i64 %shared, %all.private
  %is.large = icmp uge i64 %needed, $large_arena
  %beyond = add i64 %needed, $huge_page_less_one
  %whole.pages = and i64 %beyond, -$huge_page
  %arena.bytes = select i1 %is.large, i64 %whole.pages, i64 %needed
  %with.arena = insertvalue %Plan %whole, i64 %arena.bytes, 1
  %with.buffers = insertvalue %Plan %with.arena, ptr %buffers, 6
  %with.layouts = insertvalue %Plan %with.buffers, ptr %layouts, 7
  store %Plan %with.layouts, ptr %plan
  %result = call ptr @call_by_plan(ptr %state, ptr %plan, ptr %args, ptr %keywords)
  ret ptr %result

fall.back:
  %fallback = call ptr @PyTuple_GetItem(ptr %state, i64 1)
  %answer = call ptr @PyObject_Call(ptr %fallback, ptr %args, ptr %keywords)
  ret ptr %answer
}

; One extent of a plain ndarray, or -1 if `object` is none or lacks that axis.
define internal i64 @array_extent(ptr %object, i64 %axis) nounwind {
start:
  %type = call ptr @type_of(ptr %object)
  %ndarray = call ptr @numpy(i64 2)
  %is.array = icmp eq ptr %type, %ndarray
  br i1 %is.array, label %rank, label %refuse
rank:
  %ndim.at = getelementptr %Array, ptr %object, i64 0, i32 3
  %ndim.32 = load i32, ptr %ndim.at
  %ndim = zext i32 %ndim.32 to i64
  %has.axis = icmp ult i64 %axis, %ndim
  br i1 %has.axis, label %read, label %refuse
read:
  %shape.at = getelementptr %Array, ptr %object, i64 0, i32 4
  %shape = load ptr, ptr %shape.at
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  %extent = load i64, ptr %extent.at
  ret i64 %extent
refuse:
  ret i64 -1
}

define internal i64 @times_extents(i64 %factor, ptr %shape, i64 %rank) nounwind {
start:
  br label %each
each:
  %axis = phi i64 [0, %start], [%axis.next, %multiply]
  %product = phi i64 [%factor, %start], [%product.next, %multiply]
  %more = icmp ult i64 %axis, %rank
  br i1 %more, label %multiply, label %done
multiply:
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  %extent = load i64, ptr %extent.at
  %product.next = mul i64 %product, %extent
  %axis.next = add i64 %axis, 1
  br label %each
done:
  ret i64 %product
}
