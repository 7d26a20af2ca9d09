; Gives an array to another library as a DLPack capsule. That library may drop it from any thread,
; and as late as the interpreter's end, so the deleter cannot be Python.

; DLManagedTensor: tensor, owner, deleter.
%Managed = type { %Tensor, ptr, ptr }
; DLManagedTensorVersioned: major and minor version, owner, deleter, flags, tensor.
%Versioned = type { i32, i32, ptr, ptr, i64, %Tensor }

@managed_name = private constant [9 x i8] c"dltensor\00"
@versioned_name = private constant [19 x i8] c"dltensor_versioned\00"

; `model` is a %Tensor that lacks only the address and the GPU. `owner` keeps its shape alive.
define ptr @ts_capsule(ptr %owner, ptr %model, ptr %data, i32 %device, i32 %version) nounwind {
start:
  %modelled = load %Tensor, ptr %model
  %placed = insertvalue %Tensor %modelled, ptr %data, 0
  %tensor = insertvalue %Tensor %placed, i32 %device, 2
  %room = call ptr @malloc(i64 80)  ; for either structure
  %no.room = icmp eq ptr %room, null
  br i1 %no.room, label %starve, label %choose
starve:
  %nothing = call ptr @PyErr_NoMemory()
  ret ptr %nothing
choose:
  call void @Py_IncRef(ptr %owner)
  %is.versioned = icmp ne i32 %version, 0
  br i1 %is.versioned, label %versioned, label %managed
versioned:
  %new.owned = insertvalue %Versioned
    { i32 1, i32 0, ptr null, ptr @delete_versioned, i64 0, %Tensor zeroinitializer }, ptr %owner, 2
  %new = insertvalue %Versioned %new.owned, %Tensor %tensor, 5
  store %Versioned %new, ptr %room
  %new.capsule = call ptr @PyCapsule_New(ptr %room, ptr @versioned_name, ptr @drop_capsule)
  ret ptr %new.capsule
managed:
  %old.owned = insertvalue %Managed
    { %Tensor zeroinitializer, ptr null, ptr @delete_managed }, ptr %owner, 1
  %old = insertvalue %Managed %old.owned, %Tensor %tensor, 0
  store %Managed %old, ptr %room
  %old.capsule = call ptr @PyCapsule_New(ptr %room, ptr @managed_name, ptr @drop_capsule)
  ret ptr %old.capsule
}

; A consumer renames the capsule, and from then on it is the one to call the deleter.
define internal void @drop_capsule(ptr %capsule) nounwind {
start:
  %versioned.32 = call i32 @PyCapsule_IsValid(ptr %capsule, ptr @versioned_name)
  %is.versioned = icmp ne i32 %versioned.32, 0
  %name = select i1 %is.versioned, ptr @versioned_name, ptr @managed_name
  %unused.32 = call i32 @PyCapsule_IsValid(ptr %capsule, ptr %name)
  %is.unused = icmp ne i32 %unused.32, 0
  br i1 %is.unused, label %delete, label %done
delete:
  %room = call ptr @PyCapsule_GetPointer(ptr %capsule, ptr %name)
  %deleter = select i1 %is.versioned, ptr @delete_versioned, ptr @delete_managed
  call void %deleter(ptr %room)
  br label %done
done:
  ret void
}

define internal void @delete_versioned(ptr %room) nounwind {
  %owner.at = getelementptr %Versioned, ptr %room, i64 0, i32 2
  call void @delete(ptr %room, ptr %owner.at)
  ret void
}

define internal void @delete_managed(ptr %room) nounwind {
  %owner.at = getelementptr %Managed, ptr %room, i64 0, i32 1
  call void @delete(ptr %room, ptr %owner.at)
  ret void
}

define internal void @delete(ptr %room, ptr %owner.at) nounwind {
start:
  %owner = load ptr, ptr %owner.at
  call void @free(ptr %room)
  %running = call i32 @Py_IsInitialized()
  %is.running = icmp ne i32 %running, 0
  br i1 %is.running, label %release, label %done
release:
  %state = call i32 @PyGILState_Ensure()
  call void @Py_DecRef(ptr %owner)
  call void @PyGILState_Release(i32 %state)
  br label %done
done:
  ret void
}

declare void @free(ptr)
declare ptr @malloc(i64)
declare ptr @PyCapsule_GetPointer(ptr, ptr)
declare i32 @PyCapsule_IsValid(ptr, ptr)
declare ptr @PyCapsule_New(ptr, ptr, ptr)
declare ptr @PyErr_NoMemory()
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @Py_IsInitialized()
