; What an x86-64 processor says about itself.

; A register of a CPUID leaf, counting from EAX. Leaf -1 is the state that the system saves.
define internal i32 @capabilities(i32 %leaf, i32 %subleaf, i32 %register) nounwind {
start:
  %registers = alloca [4 x i32]
  %is.state = icmp eq i32 %leaf, -1
  br i1 %is.state, label %may.ask, label %range
may.ask:  ; Without OSXSAVE, XGETBV is itself an illegal instruction.
  %ecx = call i32 @capabilities(i32 1, i32 0, i32 2)
  %osxsave = and i32 %ecx, u0x8000000
  %absent = icmp eq i32 %osxsave, 0
  br i1 %absent, label %nothing, label %state
state:
  %xcr0 = call i64 @llvm.x86.xgetbv(i32 0)
  %saved = trunc i64 %xcr0 to i32
  ret i32 %saved
range:  ; Past its last leaf, a processor may answer with another's values.
  %first = and i32 %leaf, u0x80000000
  call void @cpuid(i32 %first, i32 0, ptr %registers)
  %last = load i32, ptr %registers
  %exists = icmp ule i32 %leaf, %last
  br i1 %exists, label %ask, label %nothing
ask:
  call void @cpuid(i32 %leaf, i32 %subleaf, ptr %registers)
  %value.at = getelementptr i32, ptr %registers, i32 %register
  %value = load i32, ptr %value.at
  ret i32 %value
nothing:
  ret i32 0
}

; CPUID has no intrinsic, and llvmlite assembles only for its own host. So this is machine code.
define internal void @cpuid(i32, i32, ptr) naked noinline optnone nounwind prologue <{
  [6 x i8], [6 x i8], [7 x i8], [8 x i8], [4 x i8]
}> <{
  [6 x i8] c"\49\89\D0\49\89\D9",        ; mov r8, rdx; mov r9, rbx
  [6 x i8] c"\89\F8\89\F1\0F\A2",        ; mov eax, edi; mov ecx, esi; cpuid
  [7 x i8] c"\41\89\00\41\89\58\04",     ; mov [r8], eax; mov [r8 + 4], ebx
  [8 x i8] c"\41\89\48\08\41\89\50\0C",  ; mov [r8 + 8], ecx; mov [r8 + 12], edx
  [4 x i8] c"\4C\89\CB\C3"               ; mov rbx, r9; ret
}> {
  ret void
}
