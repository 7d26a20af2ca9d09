; Reads the file that weights.py writes.

; Fills the two blocks, and gives a status.
define internal i32 @read_weights(ptr %path, ptr %kept, ptr %setup_only) nounwind {
start:
  %unnamed = icmp eq ptr %path, null
  br i1 %unnamed, label %unreadable, label %open
open:
  %file = call ptr @fopen(ptr %path, ptr @reading)
  %unopened = icmp eq ptr %file, null
  br i1 %unopened, label %unreadable, label %read
read:
  %status = call i32 @read_open_file(ptr %file, ptr %kept, ptr %setup_only)
  %error = call i32 @ferror(ptr %file)
  call i32 @fclose(ptr %file)
  %sound = icmp eq i32 %error, 0
  br i1 %sound, label %done, label %unreadable
done:
  ret i32 %status
unreadable:
  ret i32 $UNREADABLE_WEIGHTS
}

define internal i32 @read_open_file(ptr %file, ptr %kept, ptr %setup_only) nounwind {
start:
  %header = alloca [$header_bytes x i8]
  %header.read = call i64 @fread(ptr %header, i64 1, i64 $header_bytes, ptr %file)
  ; A file that ends inside its header is the right one as far as it goes, or another.
  %differs = call i32 @memcmp(ptr %header, ptr @weights_header, i64 %header.read)
  %ours = icmp eq i32 %differs, 0
  br i1 %ours, label %read, label %wrong
read:
  %kept.read = call i64 @fread(ptr %kept, i64 1, i64 $kept_bytes, ptr %file)
  %setup_only.read = call i64 @fread(ptr %setup_only, i64 1, i64 $setup_only_bytes, ptr %file)
  %body.read = add i64 %kept.read, %setup_only.read
  %all.read = add i64 %header.read, %body.read
  %whole = icmp eq i64 %all.read, $file_bytes
  %next = call i32 @fgetc(ptr %file)
  %ends = icmp eq i32 %next, -1
  %exact = and i1 %whole, %ends
  br i1 %exact, label %verify, label %damaged
verify:
  %so.far = call i32 @crc32(i32 -1, ptr %kept, i64 $kept_bytes)
  %inverted = call i32 @crc32(i32 %so.far, ptr %setup_only, i64 $setup_only_bytes)
  %crc = xor i32 %inverted, -1
  %intact = icmp eq i32 %crc, $crc
  br i1 %intact, label %done, label %damaged
done:
  ret i32 $OK
wrong:
  ret i32 $WRONG_WEIGHTS
damaged:
  ret i32 $DAMAGED_WEIGHTS
}

; zlib's CRC-32 less its two inversions. It takes eight bytes a step, each with a table of its own.
define internal i32 @crc32(i32 %initial, ptr %data, i64 %bytes) nounwind {
start:
  br label %check
check:
  %crc = phi i32 [%initial, %start], [%crc.next, %step]
  %offset = phi i64 [0, %start], [%offset.next, %step]
  %more = icmp ult i64 %offset, %bytes
  br i1 %more, label %step, label %done
step:
  %word.at = getelementptr i8, ptr %data, i64 %offset
  %word = load i64, ptr %word.at
  %crc.64 = zext i32 %crc to i64
  %mixed = xor i64 %word, %crc.64
  %first = call i32 @crc32_half(i64 %mixed, i64 0)
  %second = call i32 @crc32_half(i64 %word, i64 4)
  %crc.next = xor i32 %first, %second
  %offset.next = add i64 %offset, 8
  br label %check
done:
  ret i32 %crc
}

define internal i32 @crc32_half(i64 %word, i64 %from) alwaysinline nounwind {
  %from.1 = add i64 %from, 1
  %from.2 = add i64 %from, 2
  %from.3 = add i64 %from, 3
  %a = call i32 @crc32_byte(i64 %word, i64 %from)
  %b = call i32 @crc32_byte(i64 %word, i64 %from.1)
  %c = call i32 @crc32_byte(i64 %word, i64 %from.2)
  %d = call i32 @crc32_byte(i64 %word, i64 %from.3)
  %ab = xor i32 %a, %b
  %cd = xor i32 %c, %d
  %all = xor i32 %ab, %cd
  ret i32 %all
}

define internal i32 @crc32_byte(i64 %word, i64 %place) alwaysinline nounwind {
  %shift = mul i64 %place, 8
  %shifted = lshr i64 %word, %shift
  %byte = and i64 %shifted, 255
  %entry.at = getelementptr [256 x i32], ptr @crc_tables, i64 %place, i64 %byte
  %entry = load i32, ptr %entry.at
  ret i32 %entry
}

@reading = private constant [3 x i8] c"re\00"

declare i32 @fclose(ptr)
declare i32 @ferror(ptr)
declare i32 @fgetc(ptr)
declare ptr @fopen(ptr, ptr)
declare i64 @fread(ptr, i64, i64, ptr)
