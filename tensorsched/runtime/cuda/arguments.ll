; Arrays on a GPU as native code sees them: checking those that come in, and making results.
;
; Here a %Layout starts with the argument's `Form`, in arrays.py. A function that gives an address
; gives $nowhere for what it cannot take, and may leave an exception set. Python then looks again.

; DLPack's DLTensor: data, device type, device number, ndim, dtype, shape, strides, byte offset.
%Tensor = type { ptr, i32, i32, i32, i32, ptr, ptr, i64 }
; DLPackExchangeAPI: version, an older table, allocator, to a managed tensor, from one, to a
; DLTensor, current stream.
%Exchange = type { [2 x i32], ptr, ptr, ptr, ptr, ptr, ptr }

; PyTorch's %Exchange, once PyTorch uses a GPU.
@ts_pytorch_exchange = global ptr null

; `queue` is the call's, as a Python object.
define internal i64 @address_of(
    ptr %object, ptr %layout, i32 %device, ptr %queue, ptr %stream, i1 %writing) nounwind {
start:
  %kinds = call ptr @known(i64 $kinds)
  %type = call ptr @type_of(ptr %object)
  %kind.object = call ptr @PyDict_GetItem(ptr %kinds, ptr %type)
  %is.new = icmp eq ptr %kind.object, null
  br i1 %is.new, label %refuse, label %choose
choose:
  %kind = call i64 @PyLong_AsLongLong(ptr %kind.object)
  switch i64 %kind, label %interface [i64 $own_kind, label %own  i64 $pytorch_kind, label %pytorch]
own:
  %own.address = call i64 @own_address(ptr %object, ptr %layout, ptr %queue)
  br label %check
pytorch:
  %pytorch.address = call i64 @pytorch_address(ptr %object, ptr %layout, i32 %device)
  br label %check
interface:
  %interface.address = call i64 @interface_address(
    ptr %object, ptr %layout, i32 %device, ptr %stream, i1 %writing)
  br label %check
check:
  %address = phi i64
    [%own.address, %own], [%pytorch.address, %pytorch], [%interface.address, %interface]
  %excess = urem i64 %address, $alignment  ; which also refuses $nowhere
  %is.aligned = icmp eq i64 %excess, 0
  %bytes = call i64 @layout_bytes(ptr %layout)
  %is.empty = icmp eq i64 %bytes, 0
  %is.somewhere = icmp ne i64 %address, 0
  %is.there = or i1 %is.empty, %is.somewhere
  %is.usable = and i1 %is.aligned, %is.there
  br i1 %is.usable, label %accept, label %refuse
accept:
  ret i64 %address
refuse:
  ret i64 $nowhere
}

; A `DeviceArray` that belongs to this queue is on its GPU, and is ordered on its stream.
define internal i64 @own_address(ptr %array, ptr %layout, ptr %queue) nounwind {
start:
  %form = call ptr @attribute(ptr %array, i64 $_form)
  call void @Py_DecRef(ptr %form)
  %wanted = load ptr, ptr %layout
  %is.formed = icmp eq ptr %form, %wanted
  br i1 %is.formed, label %read, label %refuse
read:
  %block = call ptr @attribute(ptr %array, i64 $_block)
  call void @Py_DecRef(ptr %block)  ; The array still holds it.
  %owner = call ptr @PyTuple_GetItem(ptr %block, i64 $block_queue)
  %is.here = icmp eq ptr %owner, %queue
  br i1 %is.here, label %accept, label %refuse
accept:
  %address = call i64 @number_in(ptr %block, i64 $block_address)
  ret i64 %address
refuse:
  ret i64 $nowhere
}

define internal i64 @pytorch_address(ptr %object, ptr %layout, i32 %device) nounwind {
start:
  %tensor = alloca %Tensor
  %exchange = load ptr, ptr @ts_pytorch_exchange
  %describe.at = getelementptr %Exchange, ptr %exchange, i64 0, i32 5
  %describe = load ptr, ptr %describe.at
  ; This comes first, since a subclass may run Python, which could change the tensor's shape.
  %is_neg = call ptr @known(i64 $is_neg)
  %sign = call ptr (ptr, ptr, ...) @PyObject_CallMethodObjArgs(ptr %object, ptr %is_neg, ptr null)
  call void @Py_DecRef(ptr %sign)
  %is.plain = icmp eq ptr %sign, @_Py_FalseStruct
  br i1 %is.plain, label %ask, label %refuse
ask:
  %error = call i32 %describe(ptr %object, ptr %tensor)
  %is.described = icmp eq i32 %error, 0
  br i1 %is.described, label %read, label %refuse
read:
  %address = call i64 @tensor_address(ptr %tensor, ptr %layout, i32 %device)
  ret i64 %address
refuse:
  ret i64 $nowhere
}

define internal i64 @tensor_address(ptr %tensor, ptr %layout, i32 %device) nounwind {
start:
  %form = load ptr, ptr %layout
  %model.address = call i64 @number_in(ptr %form, i64 $form_tensor)
  %model = inttoptr i64 %model.address to ptr
  ; The device's type, its number, the rank and the element type lie side by side.
  %facts.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 1
  %facts = load <4 x i32>, ptr %facts.at, align 4
  %model.facts.at = getelementptr %Tensor, ptr %model, i64 0, i32 1
  %model.facts = load <4 x i32>, ptr %model.facts.at, align 4
  %wanted = insertelement <4 x i32> %model.facts, i32 %device, i64 1
  %equal = icmp eq <4 x i32> %facts, %wanted
  %all.equal = call i1 @llvm.vector.reduce.and.v4i1(<4 x i1> %equal)
  br i1 %all.equal, label %begin, label %refuse
begin:
  %rank.32 = extractelement <4 x i32> %facts, i64 2
  %rank = zext i32 %rank.32 to i64
  %shape.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 5
  %shape = load ptr, ptr %shape.at
  %wanted.shape.at = getelementptr %Tensor, ptr %model, i64 0, i32 5
  %wanted.shape = load ptr, ptr %wanted.shape.at
  %dense.at = getelementptr %Tensor, ptr %model, i64 0, i32 6
  %dense = load ptr, ptr %dense.at
  %given.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 6
  %given = load ptr, ptr %given.at
  %is.implied = icmp eq ptr %given, null
  %strides = select i1 %is.implied, ptr %dense, ptr %given
  br label %axes
axes:
  %axis = phi i64 [0, %begin], [%axis.next, %compare]
  %more = icmp ult i64 %axis, %rank
  br i1 %more, label %compare, label %accept
compare:
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  %extent = load i64, ptr %extent.at
  %wanted.extent.at = getelementptr i64, ptr %wanted.shape, i64 %axis
  %wanted.extent = load i64, ptr %wanted.extent.at
  %stride.at = getelementptr i64, ptr %strides, i64 %axis
  %stride = load i64, ptr %stride.at
  %wanted.stride.at = getelementptr i64, ptr %dense, i64 %axis
  %wanted.stride = load i64, ptr %wanted.stride.at
  %extent.right = icmp eq i64 %extent, %wanted.extent
  %is.dense = icmp eq i64 %stride, %wanted.stride
  %never.steps = icmp ule i64 %extent, 1
  %stride.right = or i1 %is.dense, %never.steps
  %both = and i1 %extent.right, %stride.right
  %axis.next = add i64 %axis, 1
  br i1 %both, label %axes, label %refuse
accept:
  %data = load i64, ptr %tensor
  %offset.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 7
  %offset = load i64, ptr %offset.at
  %address = add i64 %data, %offset
  ret i64 %address
refuse:
  ret i64 $nowhere
}

; Through `__cuda_array_interface__`, for an array whose work is on the call's own stream.
define internal i64 @interface_address(
    ptr %object, ptr %layout, i32 %device, ptr %stream, i1 %writing) nounwind {
start:
  %holder.at = alloca i32
  %fields = call ptr @attribute(ptr %object, i64 $__cuda_array_interface__)
  %has.none = icmp eq ptr %fields, null
  br i1 %has.none, label %done, label %form
form:
  %is.formed = call i1 @has_form(ptr %fields, ptr %layout)
  br i1 %is.formed, label %order, label %done
order:
  %named = call ptr @field(ptr %fields, i64 $stream)
  %names.none = icmp eq ptr %named, @_Py_NoneStruct
  br i1 %names.none, label %compare, label %read.stream
read.stream:
  %handle = call ptr @PyLong_AsVoidPtr(ptr %named)
  %raised = call ptr @PyErr_Occurred()
  %is.number = icmp eq ptr %raised, null
  br i1 %is.number, label %compare, label %done
compare:
  %theirs.given = phi ptr [null, %order], [%handle, %read.stream]
  %theirs = call ptr @plain_stream(ptr %theirs.given)
  %is.ordered = icmp eq ptr %theirs, %stream
  br i1 %is.ordered, label %data, label %done
data:
  %pair = call ptr @field(ptr %fields, i64 $data)
  %read.only = call ptr @PyTuple_GetItem(ptr %pair, i64 1)
  %is.pair = icmp ne ptr %read.only, null
  %is.writeable = icmp eq ptr %read.only, @_Py_FalseStruct
  %is.allowed = select i1 %writing, i1 %is.writeable, i1 %is.pair
  br i1 %is.allowed, label %locate, label %done
locate:
  %address = call i64 @number_in(ptr %pair, i64 0)
  store i32 %device, ptr %holder.at
  %error = call i32 @cuPointerGetAttribute(ptr %holder.at, i32 $device_ordinal, i64 %address)
  %holder = load i32, ptr %holder.at
  %is.known = icmp eq i32 %error, 0
  %is.ours = icmp eq i32 %holder, %device
  %is.here = and i1 %is.known, %is.ours
  %located = select i1 %is.here, i64 %address, i64 $nowhere
  br label %done
done:
  %result = phi i64 [$nowhere, %start], [$nowhere, %form], [$nowhere, %read.stream],
    [$nowhere, %compare], [$nowhere, %data], [%located, %locate]
  call void @Py_DecRef(ptr %fields)
  ret i64 %result
}

; Whether an interface has the layout's shape and element type, and no strides or mask.
define internal i1 @has_form(ptr %fields, ptr %layout) nounwind {
start:
  %form = load ptr, ptr %layout
  %strides = call ptr @field(ptr %fields, i64 $strides)
  %mask = call ptr @field(ptr %fields, i64 $mask)
  %is.dense = icmp eq ptr %strides, @_Py_NoneStruct
  %is.unmasked = icmp eq ptr %mask, @_Py_NoneStruct
  %is.plain = and i1 %is.dense, %is.unmasked
  br i1 %is.plain, label %shape, label %refuse
shape:
  %shape.right = call i1 @field_equals(ptr %fields, i64 $shape, ptr %form, i64 $form_shape)
  br i1 %shape.right, label %element, label %refuse
element:
  %type.right = call i1 @field_equals(ptr %fields, i64 $typestr, ptr %form, i64 $form_typestr)
  ret i1 %type.right
refuse:
  ret i1 false
}

define internal i1 @field_equals(ptr %fields, i64 %name, ptr %form, i64 %position) nounwind {
  %given = call ptr @field(ptr %fields, i64 %name)
  %wanted = call ptr @PyTuple_GetItem(ptr %form, i64 %position)
  %verdict = call i32 @PyObject_RichCompareBool(ptr %given, ptr %wanted, i32 2)  ; Py_EQ
  %is.equal = icmp eq i32 %verdict, 1
  ret i1 %is.equal
}

; A borrowed reference to a dict's value, or to None.
define internal ptr @field(ptr %fields, i64 %name) nounwind {
  %key = call ptr @known(i64 %name)
  %value = call ptr @PyDict_GetItem(ptr %fields, ptr %key)
  %is.absent = icmp eq ptr %value, null
  %result = select i1 %is.absent, ptr @_Py_NoneStruct, ptr %value
  ret ptr %result
}

; The legacy default stream is both 0 and 1.
define internal ptr @plain_stream(ptr %stream) nounwind {
  %is.legacy = icmp eq ptr %stream, inttoptr (i64 1 to ptr)
  %plain = select i1 %is.legacy, ptr null, ptr %stream
  ret ptr %plain
}

; A new `DeviceArray` on one of the blocks in the list `spares`, or null if that is empty.
define internal ptr @new_result(ptr %layout, ptr %spares) nounwind {
start:
  %pop = call ptr @known(i64 $pop)
  %block = call ptr (ptr, ptr, ...) @PyObject_CallMethodObjArgs(ptr %spares, ptr %pop, ptr null)
  %has.none = icmp eq ptr %block, null
  br i1 %has.none, label %done, label %make
make:
  %type = call ptr @known(i64 $array_type)
  %array = call ptr @PyType_GenericAlloc(ptr %type, i64 0)
  %no.array = icmp eq ptr %array, null
  br i1 %no.array, label %done, label %fill
fill:
  %form = load ptr, ptr %layout
  call void @set_attribute(ptr %array, i64 $_form, ptr %form)
  call void @set_attribute(ptr %array, i64 $_block, ptr %block)
  call void @set_attribute(ptr %array, i64 $_home, ptr %spares)
  br label %done
done:
  %result = phi ptr [null, %start], [null, %make], [%array, %fill]
  call void @Py_DecRef(ptr %block)
  ret ptr %result
}

define internal ptr @attribute(ptr %object, i64 %name) nounwind {
  %key = call ptr @known(i64 %name)
  %value = call ptr @PyObject_GetAttr(ptr %object, ptr %key)
  ret ptr %value
}

define internal void @set_attribute(ptr %object, i64 %name, ptr %value) nounwind {
  %key = call ptr @known(i64 %name)
  call i32 @PyObject_SetAttr(ptr %object, ptr %key, ptr %value)
  ret void
}

define internal i64 @number_in(ptr %tuple, i64 %position) nounwind {
  %item = call ptr @PyTuple_GetItem(ptr %tuple, i64 %position)
  %number = call i64 @PyLong_AsLongLong(ptr %item)
  ret i64 %number
}

@_Py_FalseStruct = external global i8
declare ptr @PyErr_Occurred()
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyObject_CallMethodObjArgs(ptr, ptr, ...)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare i32 @PyObject_RichCompareBool(ptr, ptr, i32)
declare i32 @PyObject_SetAttr(ptr, ptr, ptr)
declare ptr @PyType_GenericAlloc(ptr, i64)
declare i32 @cuPointerGetAttribute(ptr, i32, i64)
