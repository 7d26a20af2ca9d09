; The function that Python calls to run any kernel. It takes plain contiguous arrays, and passes
; every other call on to a Python function.

; `Plan` in entry.py: function, arena bytes, input count, output count, whether the one output
; stands outside a tuple, buffer count, buffers, layouts, and the kernel's view of the pool. Then
; the module's `ts_sizes` or null, and for that the count of sizes, their sources, and the count of
; its answers. Last, for each output, the position of the argument that serves as it, or -1.
%Plan = type { ptr, i64, i64, i64, i64, i64, ptr, ptr, { ptr, i64 }, ptr, i64, ptr, i64, ptr }

@method_name = private constant [7 x i8] c"kernel\00"
; A PyMethodDef with METH_VARARGS | METH_KEYWORDS.
@method = internal global { ptr, ptr, i32, ptr } { ptr @method_name, ptr @call, i32 3, ptr null }

define void @ts_initialize(ptr %numpy.api) nounwind {
  call void @import_numpy(ptr %numpy.api)
  call void @intern_keyword()
  ret void
}

; `state` is a tuple: the plan's address, the fallback, a function that raises a fault word, and
; whatever must stay alive.
define ptr @ts_bind(ptr %state) nounwind {
  %function = call ptr @PyCFunction_NewEx(ptr @method, ptr %state, ptr null)
  ret ptr %function
}

define internal ptr @call(ptr %state, ptr %args, ptr %keywords) nounwind {
start:
  %address = call ptr @PyTuple_GetItem(ptr %state, i64 0)
  %plan = call ptr @PyLong_AsVoidPtr(ptr %address)
  %sizing.at = getelementptr %Plan, ptr %plan, i64 0, i32 9
  %sizing = load ptr, ptr %sizing.at
  %is.fixed = icmp eq ptr %sizing, null
  %way = select i1 %is.fixed, ptr @call_by_plan, ptr @call_with_sizes
  %answer = call ptr %way(ptr %state, ptr %plan, ptr %args, ptr %keywords)
  ret ptr %answer
}

define internal ptr @call_by_plan(ptr %state, ptr %plan, ptr %args, ptr %keywords) nounwind {
start:
  %inputs.at = getelementptr %Plan, ptr %plan, i64 0, i32 2
  %inputs = load i64, ptr %inputs.at
  %outputs.at = getelementptr %Plan, ptr %plan, i64 0, i32 3
  %outputs = load i64, ptr %outputs.at
  %single.at = getelementptr %Plan, ptr %plan, i64 0, i32 4
  %single.64 = load i64, ptr %single.at
  %single = icmp ne i64 %single.64, 0
  %count.at = getelementptr %Plan, ptr %plan, i64 0, i32 5
  %count = load i64, ptr %count.at
  %fixed.at = getelementptr %Plan, ptr %plan, i64 0, i32 6
  %fixed = load ptr, ptr %fixed.at
  %layouts.at = getelementptr %Plan, ptr %plan, i64 0, i32 7
  %layouts = load ptr, ptr %layouts.at
  %output.layouts = getelementptr %Layout, ptr %layouts, i64 %inputs
  %buffers = alloca ptr, i64 %count
  %buffers.bytes = mul i64 %count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %buffers, ptr %fixed, i64 %buffers.bytes, i1 false)
  %given = call i64 @PyTuple_Size(ptr %args)
  %out = call ptr @out_argument(ptr %keywords)
  %count.right = icmp eq i64 %given, %inputs
  %keywords.right = icmp ne ptr %out, null
  %well.formed = and i1 %count.right, %keywords.right
  br i1 %well.formed, label %each.input, label %fall.back

each.input:
  %i = phi i64 [0, %start], [%i.next, %input]
  %more.inputs = icmp ult i64 %i, %inputs
  br i1 %more.inputs, label %input, label %choose
input:
  %in.array = call ptr @PyTuple_GetItem(ptr %args, i64 %i)
  %in.layout = getelementptr %Layout, ptr %layouts, i64 %i
  %in.data = call ptr @array_data(ptr %in.array, ptr %in.layout, i32 $input_flags)
  %in.slot = getelementptr ptr, ptr %buffers, i64 %i
  store ptr %in.data, ptr %in.slot
  %i.next = add i64 %i, 1
  %in.refused = icmp eq ptr %in.data, null
  br i1 %in.refused, label %fall.back, label %each.input

choose:
  %fresh = icmp eq ptr %out, @_Py_NoneStruct
  br i1 %fresh, label %allocate, label %borrow
allocate:
  %donors.at = getelementptr %Plan, ptr %plan, i64 0, i32 13
  %donors = load ptr, ptr %donors.at
  %allocated = call ptr @new_outputs(
    ptr %output.layouts, i64 %outputs, i1 %single, ptr %donors, ptr %args)
  %unallocated = icmp eq ptr %allocated, null
  br i1 %unallocated, label %fail, label %have.result
borrow:
  %borrowed = call ptr @given_outputs(ptr %out, i64 %outputs, i1 %single)
  %unusable = icmp eq ptr %borrowed, null
  br i1 %unusable, label %fall.back, label %have.result
have.result:
  %result = phi ptr [%allocated, %allocate], [%borrowed, %borrow]
  br label %each.output

each.output:
  %o = phi i64 [0, %have.result], [%o.next, %output.ready]
  %more.outputs = icmp ult i64 %o, %outputs
  br i1 %more.outputs, label %pick, label %run
pick:
  br i1 %single, label %output, label %unpack
unpack:
  %item = call ptr @PyTuple_GetItem(ptr %result, i64 %o)
  br label %output
output:
  %out.array = phi ptr [%result, %pick], [%item, %unpack]
  %position = add i64 %inputs, %o
  %out.layout = getelementptr %Layout, ptr %layouts, i64 %position
  %out.data = call ptr @array_data(ptr %out.array, ptr %out.layout, i32 $output_flags)
  %out.slot = getelementptr ptr, ptr %buffers, i64 %position
  store ptr %out.data, ptr %out.slot
  %out.refused = icmp eq ptr %out.data, null
  br i1 %out.refused, label %drop.and.fall.back, label %overlap
overlap:
  %rivals = select i1 %fresh, i64 0, i64 %position
  %clash = call i1 @overlaps(ptr %buffers, ptr %layouts, i64 %position, i64 %rivals)
  br i1 %clash, label %drop.and.fall.back, label %output.ready
output.ready:
  %o.next = add i64 %o, 1
  br label %each.output

run:
  %succeeded = call i1 @run(ptr %state, ptr %plan, ptr %buffers)
  br i1 %succeeded, label %done, label %drop.and.fail
done:
  ret ptr %result
drop.and.fail:
  call void @Py_DecRef(ptr %result)
  br label %fail
fail:
  ret ptr null
drop.and.fall.back:
  call void @Py_DecRef(ptr %result)
  br label %fall.back
fall.back:
  %fallback = call ptr @PyTuple_GetItem(ptr %state, i64 1)
  %answer = call ptr @PyObject_Call(ptr %fallback, ptr %args, ptr %keywords)
  ret ptr %answer
}

; Runs the kernel without the GIL. False means that an exception is set.
define internal i1 @run(ptr %state, ptr %plan, ptr %buffers) nounwind {
start:
  %bytes.at = getelementptr %Plan, ptr %plan, i64 0, i32 1
  %bytes = load i64, ptr %bytes.at
  %needless = icmp eq i64 %bytes, 0
  br i1 %needless, label %go, label %take
take:
  %block = call ptr @take_arena(i64 %bytes)
  %no.memory = icmp eq ptr %block, null
  br i1 %no.memory, label %starve, label %go
starve:
  call void @raise_no_memory(i64 %bytes)
  ret i1 false
go:
  %arena = phi ptr [null, %start], [%block, %take]
  %function = load ptr, ptr %plan
  %pool = getelementptr %Plan, ptr %plan, i64 0, i32 8
  %thread = call ptr @PyEval_SaveThread()
  %fault = call i64 %function(ptr %buffers, ptr %arena, ptr %pool)
  call void @PyEval_RestoreThread(ptr %thread)
  call void @give_block(ptr %arena)
  %sound = icmp eq i64 %fault, 0
  br i1 %sound, label %done, label %raise
done:
  ret i1 true
raise:
  %raiser = call ptr @PyTuple_GetItem(ptr %state, i64 2)
  %word = call ptr @PyLong_FromUnsignedLongLong(i64 %fault)
  call ptr (ptr, ...) @PyObject_CallFunctionObjArgs(ptr %raiser, ptr %word, ptr null)
  call void @Py_DecRef(ptr %word)
  ret i1 false
}

; A new reference to the call's result, made of fresh arrays and donated arguments; or null with an
; exception set.
define internal ptr @new_outputs(
    ptr %layouts, i64 %count, i1 %single, ptr %donors, ptr %args) nounwind {
start:
  br i1 %single, label %one, label %several
one:
  %only = call ptr @ts_new_array(ptr %layouts)
  ret ptr %only
several:
  %tuple = call ptr @PyTuple_New(i64 %count)
  %no.tuple = icmp eq ptr %tuple, null
  br i1 %no.tuple, label %fail, label %each
each:
  %i = phi i64 [0, %several], [%i.next, %keep]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %choose, label %done
choose:
  %donor.at = getelementptr i64, ptr %donors, i64 %i
  %donor = load i64, ptr %donor.at
  %is.donated = icmp sge i64 %donor, 0
  br i1 %is.donated, label %take, label %make
take:
  %argument = call ptr @PyTuple_GetItem(ptr %args, i64 %donor)
  call void @Py_IncRef(ptr %argument)
  br label %keep
make:
  %layout = getelementptr %Layout, ptr %layouts, i64 %i
  %fresh = call ptr @ts_new_array(ptr %layout)
  %no.array = icmp eq ptr %fresh, null
  br i1 %no.array, label %fail, label %keep
keep:
  %array = phi ptr [%argument, %take], [%fresh, %make]
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %i, ptr %array)
  %i.next = add i64 %i, 1
  br label %each
done:
  ret ptr %tuple
fail:
  call void @Py_DecRef(ptr %tuple)
  ret ptr null
}
