; What the entries for a CPU and for a GPU share: reading a call's `out=`, and Python's functions.

; `Layout` in entry.py.
%Layout = type { ptr, i64, ptr, i64 }  ; dtype, ndim, shape, bytes

@out_text = private constant [4 x i8] c"out\00"
@out_keyword = internal global ptr null

define internal void @intern_keyword() nounwind {
  %keyword = call ptr @PyUnicode_InternFromString(ptr @out_text)
  store ptr %keyword, ptr @out_keyword
  ret void
}

define internal ptr @type_of(ptr %object) nounwind {
  %at = getelementptr i8, ptr %object, i64 $type_offset
  %type = load ptr, ptr %at
  ret ptr %type
}

define internal i64 @layout_bytes(ptr %layout) nounwind {
  %at = getelementptr %Layout, ptr %layout, i64 0, i32 3
  %bytes = load i64, ptr %at
  ret i64 %bytes
}

; The value of `out=`, None if there is none, or null if there is any other keyword.
define internal ptr @out_argument(ptr %keywords) nounwind {
start:
  %absent = icmp eq ptr %keywords, null
  br i1 %absent, label %none, label %count
count:
  %size = call i64 @PyDict_Size(ptr %keywords)
  switch i64 %size, label %other [i64 0, label %none  i64 1, label %look.up]
look.up:
  %keyword = load ptr, ptr @out_keyword
  %out = call ptr @PyDict_GetItem(ptr %keywords, ptr %keyword)
  ret ptr %out
none:
  ret ptr @_Py_NoneStruct
other:
  ret ptr null
}

; A new reference to the call's result, made of the caller's `out`; or null if it has another form.
define internal ptr @given_outputs(ptr %out, i64 %count, i1 %single) nounwind {
start:
  br i1 %single, label %keep, label %several
keep:
  call void @Py_IncRef(ptr %out)
  ret ptr %out
several:
  %type = call ptr @type_of(ptr %out)
  %is.tuple = icmp eq ptr %type, @PyTuple_Type
  %is.list = icmp eq ptr %type, @PyList_Type
  %is.sequence = or i1 %is.tuple, %is.list
  br i1 %is.sequence, label %freeze, label %refuse
freeze:  ; Another thread could empty a list while the kernel runs.
  %tuple = call ptr @PySequence_Tuple(ptr %out)
  %no.tuple = icmp eq ptr %tuple, null
  br i1 %no.tuple, label %forgive, label %measure
forgive:
  call void @PyErr_Clear()
  br label %refuse
measure:
  %size = call i64 @PyTuple_Size(ptr %tuple)
  %size.right = icmp eq i64 %size, %count
  br i1 %size.right, label %done, label %drop
done:
  ret ptr %tuple
drop:
  call void @Py_DecRef(ptr %tuple)
  br label %refuse
refuse:
  ret ptr null
}

; Whether buffer `position` shares a byte with one of the first `rivals` buffers.
define internal i1 @overlaps(ptr %buffers, ptr %layouts, i64 %position, i64 %rivals) nounwind {
start:
  %begin.at = getelementptr i64, ptr %buffers, i64 %position
  %begin = load i64, ptr %begin.at
  %layout = getelementptr %Layout, ptr %layouts, i64 %position
  %bytes = call i64 @layout_bytes(ptr %layout)
  %end = add i64 %begin, %bytes
  br label %each
each:
  %i = phi i64 [0, %start], [%i.next, %compare]
  %more = icmp ult i64 %i, %rivals
  br i1 %more, label %compare, label %done
compare:
  %rival.begin.at = getelementptr i64, ptr %buffers, i64 %i
  %rival.begin = load i64, ptr %rival.begin.at
  %rival.layout = getelementptr %Layout, ptr %layouts, i64 %i
  %rival.bytes = call i64 @layout_bytes(ptr %rival.layout)
  %rival.end = add i64 %rival.begin, %rival.bytes
  %from = call i64 @llvm.umax.i64(i64 %begin, i64 %rival.begin)
  %to = call i64 @llvm.umin.i64(i64 %end, i64 %rival.end)
  %shared = icmp ult i64 %from, %to
  %i.next = add i64 %i, 1
  br i1 %shared, label %done, label %each
done:
  ret i1 %more
}

@PyList_Type = external global i8
@PyTuple_Type = external global i8
@_Py_NoneStruct = external global i8
declare ptr @PyCFunction_NewEx(ptr, ptr, ptr)
declare ptr @PyDict_GetItem(ptr, ptr)
declare i64 @PyDict_Size(ptr)
declare void @PyErr_Clear()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromUnsignedLongLong(i64)
declare ptr @PyObject_Call(ptr, ptr, ptr)
declare ptr @PyObject_CallFunctionObjArgs(ptr, ...)
declare ptr @PySequence_Tuple(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)
declare i64 @PyTuple_Size(ptr)
declare ptr @PyUnicode_InternFromString(ptr)
declare void @Py_DecRef(ptr)
declare void @Py_IncRef(ptr)
