; What Linux says about an AArch64 processor.

; The low half of an entry of the auxiliary vector.
define internal i32 @capabilities(i32 %entry, i32, i32) nounwind {
  %type = zext i32 %entry to i64
  %value = call i64 @getauxval(i64 %type)
  %low = trunc i64 %value to i32
  ret i32 %low
}

declare i64 @getauxval(i64)
