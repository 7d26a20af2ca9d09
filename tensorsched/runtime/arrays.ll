; NumPy arrays as native code sees them: checking those that come in, and making outputs.

; NumPy 2's PyArrayObject: reference count, type, data, ndim, shape, strides, base, dtype, flags,
; weak references, buffer information, memory handler.
%Array = type { [$type_offset x i8], ptr, ptr, i32, ptr, ptr, ptr, ptr, i32, ptr, ptr, ptr }

; NumPy's PyDataMem_Handler: name, version, context, malloc, calloc, realloc, free. NumPy turns to
; an array's own handler only to resize, refill or free it, and none of these calls calloc.
%Handler = type { [12 x i8], [115 x i8], i8, ptr, ptr, ptr, ptr, ptr }

@handler = internal global %Handler {
  [12 x i8] c"tensorsched\00", [115 x i8] zeroinitializer, i8 1, ptr null,
  ptr @handler_malloc, ptr null, ptr @handler_realloc, ptr @handler_free
}
@handler_tag = private constant [12 x i8] c"mem_handler\00"
@handler_capsule = internal global ptr null
@numpy_table = internal global ptr null

define internal void @import_numpy(ptr %api) nounwind {
  %table = call ptr @PyCapsule_GetPointer(ptr %api, ptr null)
  store ptr %table, ptr @numpy_table
  %capsule = call ptr @PyCapsule_New(ptr @handler, ptr @handler_tag, ptr null)
  store ptr %capsule, ptr @handler_capsule
  ret void
}

define internal ptr @numpy(i64 %index) nounwind {
  %table = load ptr, ptr @numpy_table
  %at = getelementptr ptr, ptr %table, i64 %index
  %entry = load ptr, ptr %at
  ret ptr %entry
}

; The data of `object` if it is a plain ndarray of this layout with these flags, else null.
define internal ptr @array_data(ptr %object, ptr %layout, i32 %needed) nounwind {
start:
  %type = call ptr @type_of(ptr %object)
  %ndarray = call ptr @numpy(i64 2)  ; PyArray_Type
  %is.array = icmp eq ptr %type, %ndarray
  br i1 %is.array, label %flags.and.rank, label %refuse
flags.and.rank:
  %flags.at = getelementptr %Array, ptr %object, i64 0, i32 8
  %flags = load i32, ptr %flags.at
  %present = and i32 %flags, %needed
  %flags.right = icmp eq i32 %present, %needed
  %ndim.at = getelementptr %Array, ptr %object, i64 0, i32 3
  %ndim.32 = load i32, ptr %ndim.at
  %ndim = zext i32 %ndim.32 to i64
  %rank.at = getelementptr %Layout, ptr %layout, i64 0, i32 1
  %rank = load i64, ptr %rank.at
  %rank.right = icmp eq i64 %ndim, %rank
  %both = and i1 %flags.right, %rank.right
  %shape.at = getelementptr %Array, ptr %object, i64 0, i32 4
  %shape = load ptr, ptr %shape.at
  %wanted.shape.at = getelementptr %Layout, ptr %layout, i64 0, i32 2
  %wanted.shape = load ptr, ptr %wanted.shape.at
  br i1 %both, label %axes, label %refuse
axes:
  %axis = phi i64 [0, %flags.and.rank], [%axis.next, %compare]
  %more = icmp ult i64 %axis, %ndim
  br i1 %more, label %compare, label %element
compare:
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  %extent = load i64, ptr %extent.at
  %wanted.extent.at = getelementptr i64, ptr %wanted.shape, i64 %axis
  %wanted.extent = load i64, ptr %wanted.extent.at
  %extent.right = icmp eq i64 %extent, %wanted.extent
  %axis.next = add i64 %axis, 1
  br i1 %extent.right, label %axes, label %refuse
element:
  %dtype.at = getelementptr %Array, ptr %object, i64 0, i32 7
  %dtype = load ptr, ptr %dtype.at
  %wanted.dtype = load ptr, ptr %layout
  %identical = icmp eq ptr %dtype, %wanted.dtype
  br i1 %identical, label %accept, label %equate
equate:
  %equivalent_types = call ptr @numpy(i64 182)  ; PyArray_EquivTypes
  %verdict = call i8 %equivalent_types(ptr %dtype, ptr %wanted.dtype)
  %equivalent = icmp ne i8 %verdict, 0
  br i1 %equivalent, label %accept, label %refuse
accept:
  %data.at = getelementptr %Array, ptr %object, i64 0, i32 2
  %data = load ptr, ptr %data.at
  ret ptr %data
refuse:
  ret ptr null
}

; An ordinary array that owns a block from memory.ll, or null with an exception set.
define ptr @ts_new_array(ptr %layout) nounwind {
start:
  %bytes = call i64 @layout_bytes(ptr %layout)
  %data = call ptr @take_block(i64 %bytes)
  %no.memory = icmp eq ptr %data, null
  br i1 %no.memory, label %raise, label %wrap
raise:
  call void @raise_no_memory(i64 %bytes)
  ret ptr null
wrap:
  %dtype = load ptr, ptr %layout
  call void @Py_IncRef(ptr %dtype)
  %ndim.at = getelementptr %Layout, ptr %layout, i64 0, i32 1
  %ndim = load i64, ptr %ndim.at
  %ndim.32 = trunc i64 %ndim to i32
  %shape.at = getelementptr %Layout, ptr %layout, i64 0, i32 2
  %shape = load ptr, ptr %shape.at
  %ndarray = call ptr @numpy(i64 2)
  %new_from_descr = call ptr @numpy(i64 94)  ; PyArray_NewFromDescr
  %array = call ptr %new_from_descr(
    ptr %ndarray, ptr %dtype, i32 %ndim.32, ptr %shape, ptr null, ptr %data, i32 $output_flags, ptr null)
  %failed = icmp eq ptr %array, null
  br i1 %failed, label %undo, label %own
undo:
  call void @give_block(ptr %data)
  ret ptr null
own:
  %flags.at = getelementptr %Array, ptr %array, i64 0, i32 8
  %flags = load i32, ptr %flags.at
  %owning = or i32 %flags, 4  ; NPY_ARRAY_OWNDATA
  store i32 %owning, ptr %flags.at
  %capsule = load ptr, ptr @handler_capsule
  call void @Py_IncRef(ptr %capsule)
  %handler.at = getelementptr %Array, ptr %array, i64 0, i32 11
  store ptr %capsule, ptr %handler.at
  ret ptr %array
}

@no_memory = private constant [39 x i8] c"cannot allocate %zu bytes for a kernel\00"

define internal void @raise_no_memory(i64 %bytes) nounwind {
  %type = load ptr, ptr @PyExc_MemoryError
  call ptr (ptr, ptr, ...) @PyErr_Format(ptr %type, ptr @no_memory, i64 %bytes)
  ret void
}

define internal ptr @handler_malloc(ptr %context, i64 %bytes) nounwind {
  %block = call ptr @take_block(i64 %bytes)
  ret ptr %block
}

define internal ptr @handler_realloc(ptr %context, ptr %old, i64 %bytes) nounwind {
start:
  %new = call ptr @take_block(i64 %bytes)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %done, label %move
move:
  %capacity = call i64 @capacity(ptr %old)
  %kept = call i64 @llvm.umin.i64(i64 %capacity, i64 %bytes)
  call void @llvm.memcpy.p0.p0.i64(ptr %new, ptr %old, i64 %kept, i1 false)
  call void @give_block(ptr %old)
  br label %done
done:
  ret ptr %new
}

define internal void @handler_free(ptr %context, ptr %block, i64 %bytes) nounwind {
  call void @give_block(ptr %block)
  ret void
}

@PyExc_MemoryError = external global ptr
declare ptr @PyCapsule_GetPointer(ptr, ptr)
declare ptr @PyCapsule_New(ptr, ptr, ptr)
declare ptr @PyErr_Format(ptr, ptr, ...)
