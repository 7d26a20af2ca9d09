; The function that Python calls to run a kernel on a GPU. It takes arrays that are on that GPU and
; ready for the current stream, and passes every other call on to a Python function. So does the
; first call on a stream, and one that finds no spare memory for a result.

; `_Plan` in entry.py: input count, output count, whether the one output stands outside a tuple,
; the GPU's number, layouts.
%Plan = type { i64, i64, i64, i32, ptr }

@method_name = private constant [7 x i8] c"kernel\00"
; A PyMethodDef with METH_VARARGS | METH_KEYWORDS.
@method = internal global { ptr, ptr, i32, ptr } { ptr @method_name, ptr @call, i32 3, ptr null }
@known_objects = internal global ptr null

; `known` is a tuple of the names and other objects that this code uses.
define void @ts_initialize(ptr %known) nounwind {
  call void @Py_IncRef(ptr %known)
  store ptr %known, ptr @known_objects
  call void @intern_keyword()
  ret void
}

define internal ptr @known(i64 %position) nounwind {
  %all = load ptr, ptr @known_objects
  %object = call ptr @PyTuple_GetItem(ptr %all, i64 %position)
  ret ptr %object
}

; `state` is a tuple: the plan's address, the fallback, a function that raises a status or a fault
; word, a dict with the `Route` of each stream, and whatever must stay alive.
define ptr @ts_bind(ptr %state) nounwind {
  %function = call ptr @PyCFunction_NewEx(ptr @method, ptr %state, ptr null)
  ret ptr %function
}

define internal ptr @call(ptr %state, ptr %args, ptr %keywords) nounwind {
start:
  %fault.at = alloca i64
  %stream.at = alloca ptr
  %plan.object = call ptr @PyTuple_GetItem(ptr %state, i64 0)
  %plan = call ptr @PyLong_AsVoidPtr(ptr %plan.object)
  %inputs = load i64, ptr %plan
  %outputs.at = getelementptr %Plan, ptr %plan, i64 0, i32 1
  %outputs = load i64, ptr %outputs.at
  %single.at = getelementptr %Plan, ptr %plan, i64 0, i32 2
  %single.64 = load i64, ptr %single.at
  %single = icmp ne i64 %single.64, 0
  %device.at = getelementptr %Plan, ptr %plan, i64 0, i32 3
  %device = load i32, ptr %device.at
  %layouts.at = getelementptr %Plan, ptr %plan, i64 0, i32 4
  %layouts = load ptr, ptr %layouts.at
  %count = add i64 %inputs, %outputs
  %addresses = alloca i64, i64 %count
  %given = call i64 @PyTuple_Size(ptr %args)
  %out = call ptr @out_argument(ptr %keywords)
  %count.right = icmp eq i64 %given, %inputs
  %has.input = icmp ne i64 %inputs, 0  ; With none, a fresh result goes to the host.
  %keywords.right = icmp ne ptr %out, null
  %inputs.right = and i1 %count.right, %has.input
  %well.formed = and i1 %inputs.right, %keywords.right
  br i1 %well.formed, label %find.stream, label %fall.back

find.stream:
  %has.stream = call i1 @current_stream(i32 %device, ptr %stream.at)
  br i1 %has.stream, label %find.route, label %fall.back
find.route:
  %stream.given = load ptr, ptr %stream.at
  %stream = call ptr @plain_stream(ptr %stream.given)
  %routes = call ptr @PyTuple_GetItem(ptr %state, i64 3)
  %route = call ptr @route_for(ptr %routes, ptr %stream)
  %no.route = icmp eq ptr %route, null
  br i1 %no.route, label %fall.back, label %have.route
have.route:
  %queue = call ptr @PyTuple_GetItem(ptr %route, i64 $route_queue)
  br label %each.input

each.input:
  %i = phi i64 [0, %have.route], [%i.next, %input]
  %more.inputs = icmp ult i64 %i, %inputs
  br i1 %more.inputs, label %input, label %choose
input:
  %in.array = call ptr @PyTuple_GetItem(ptr %args, i64 %i)
  %in.layout = getelementptr %Layout, ptr %layouts, i64 %i
  %in.address = call i64 @address_of(
    ptr %in.array, ptr %in.layout, i32 %device, ptr %queue, ptr %stream, i1 false)
  %in.slot = getelementptr i64, ptr %addresses, i64 %i
  store i64 %in.address, ptr %in.slot
  %i.next = add i64 %i, 1
  %in.refused = icmp eq i64 %in.address, $nowhere
  br i1 %in.refused, label %fall.back, label %each.input

choose:
  %fresh = icmp eq ptr %out, @_Py_NoneStruct
  br i1 %fresh, label %allocate, label %borrow
allocate:
  %output.layouts = getelementptr %Layout, ptr %layouts, i64 %inputs
  %spares = call ptr @PyTuple_GetItem(ptr %route, i64 $route_spares)
  %allocated = call ptr @new_results(ptr %output.layouts, i64 %outputs, i1 %single, ptr %spares)
  br label %have.result
borrow:
  %borrowed = call ptr @given_outputs(ptr %out, i64 %outputs, i1 %single)
  br label %have.result
have.result:
  %result = phi ptr [%allocated, %allocate], [%borrowed, %borrow]
  %no.result = icmp eq ptr %result, null
  br i1 %no.result, label %fall.back, label %each.output

each.output:
  %o = phi i64 [0, %have.result], [%o.next, %overlap]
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
  %out.address = call i64 @address_of(
    ptr %out.array, ptr %out.layout, i32 %device, ptr %queue, ptr %stream, i1 true)
  %out.slot = getelementptr i64, ptr %addresses, i64 %position
  store i64 %out.address, ptr %out.slot
  %out.refused = icmp eq i64 %out.address, $nowhere
  br i1 %out.refused, label %drop.and.fall.back, label %overlap
overlap:
  %rivals = select i1 %fresh, i64 0, i64 %position
  %clash = call i1 @overlaps(ptr %addresses, ptr %layouts, i64 %position, i64 %rivals)
  %o.next = add i64 %o, 1
  br i1 %clash, label %drop.and.fall.back, label %each.output

run:
  %launcher.address = call i64 @number_in(ptr %route, i64 $route_address)
  %launcher = inttoptr i64 %launcher.address to ptr
  %thread = call ptr @PyEval_SaveThread()
  %status = call i64 @ts_submit(ptr %launcher, ptr %addresses, ptr %fault.at)
  call void @PyEval_RestoreThread(ptr %thread)
  %fault = load i64, ptr %fault.at
  %trouble = or i64 %status, %fault
  %is.well = icmp eq i64 %trouble, 0
  br i1 %is.well, label %done, label %unwell
done:
  ret ptr %result
unwell:
  %is.declined = icmp eq i64 %status, $declined
  br i1 %is.declined, label %drop.and.fall.back, label %raise
raise:
  call void @Py_DecRef(ptr %result)
  %raiser = call ptr @PyTuple_GetItem(ptr %state, i64 2)
  %nothing = call ptr (ptr, ptr, ...) @PyObject_CallFunction(
    ptr %raiser, ptr @two_words, i64 %status, i64 %fault)
  ret ptr %nothing

drop.and.fall.back:
  call void @Py_DecRef(ptr %result)
  br label %fall.back
fall.back:
  %raised = call ptr @PyErr_Occurred()
  %is.clear = icmp eq ptr %raised, null
  br i1 %is.clear, label %ask.python, label %sort.exception
sort.exception:  ; An interrupt in an argument's own Python code must not be lost.
  %ordinary = load ptr, ptr @PyExc_Exception
  %matches = call i32 @PyErr_ExceptionMatches(ptr %ordinary)
  %is.ordinary = icmp ne i32 %matches, 0
  br i1 %is.ordinary, label %ask.python, label %fail
fail:
  ret ptr null
ask.python:
  call void @PyErr_Clear()
  %fallback = call ptr @PyTuple_GetItem(ptr %state, i64 1)
  %answer = call ptr @PyObject_Call(ptr %fallback, ptr %args, ptr %keywords)
  ret ptr %answer
}

@two_words = private constant [3 x i8] c"KK\00"
@one_int = private constant [2 x i8] c"i\00"

; As `current_stream` in streams.py, which is asked only while PyTorch may be about to use a GPU.
define internal i1 @current_stream(i32 %device, ptr %stream.at) nounwind {
start:
  store ptr null, ptr %stream.at
  %exchange = load ptr, ptr @ts_pytorch_exchange
  %is.followed = icmp ne ptr %exchange, null
  br i1 %is.followed, label %natively, label %look
natively:
  %ask.at = getelementptr %Exchange, ptr %exchange, i64 0, i32 6
  %ask = load ptr, ptr %ask.at
  %error = call i32 %ask(i32 $cuda_device, i32 %device, ptr %stream.at)
  %is.told = icmp eq i32 %error, 0
  ret i1 %is.told
look:
  %modules = call ptr @known(i64 $modules)
  %torch = call ptr @field(ptr %modules, i64 $torch)
  %is.absent = icmp eq ptr %torch, @_Py_NoneStruct
  br i1 %is.absent, label %done, label %in.python
in.python:
  %function = call ptr @known(i64 $current_stream)
  %answer = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %function, ptr @one_int, i32 %device)
  %has.failed = icmp eq ptr %answer, null
  br i1 %has.failed, label %fail, label %read
read:
  %stream = call ptr @PyLong_AsVoidPtr(ptr %answer)
  store ptr %stream, ptr %stream.at
  call void @Py_DecRef(ptr %answer)
  br label %done
done:
  ret i1 true
fail:
  ret i1 false
}

; A borrowed reference or null. No route is ever taken out of the dict.
define internal ptr @route_for(ptr %routes, ptr %stream) nounwind {
start:
  %key = call ptr @PyLong_FromVoidPtr(ptr %stream)
  %no.key = icmp eq ptr %key, null
  br i1 %no.key, label %fail, label %look.up
look.up:
  %route = call ptr @PyDict_GetItem(ptr %routes, ptr %key)
  call void @Py_DecRef(ptr %key)
  ret ptr %route
fail:
  ret ptr null
}

; A new reference to the call's result, or null. `spares` has a list of blocks for each output.
define internal ptr @new_results(ptr %layouts, i64 %count, i1 %single, ptr %spares) nounwind {
start:
  br i1 %single, label %one, label %several
one:
  %only.spares = call ptr @PyTuple_GetItem(ptr %spares, i64 0)
  %only = call ptr @new_result(ptr %layouts, ptr %only.spares)
  ret ptr %only
several:
  %tuple = call ptr @PyTuple_New(i64 %count)
  %no.tuple = icmp eq ptr %tuple, null
  br i1 %no.tuple, label %fail, label %each
each:
  %i = phi i64 [0, %several], [%i.next, %keep]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %make, label %done
make:
  %layout = getelementptr %Layout, ptr %layouts, i64 %i
  %own.spares = call ptr @PyTuple_GetItem(ptr %spares, i64 %i)
  %array = call ptr @new_result(ptr %layout, ptr %own.spares)
  %no.array = icmp eq ptr %array, null
  br i1 %no.array, label %fail, label %keep
keep:
  call i32 @PyTuple_SetItem(ptr %tuple, i64 %i, ptr %array)
  %i.next = add i64 %i, 1
  br label %each
done:
  ret ptr %tuple
fail:
  call void @Py_DecRef(ptr %tuple)
  ret ptr null
}

@PyExc_Exception = external global ptr
declare i32 @PyErr_ExceptionMatches(ptr)
declare ptr @PyLong_FromVoidPtr(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
