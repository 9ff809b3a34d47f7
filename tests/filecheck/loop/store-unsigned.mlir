// RUN: onnx-opt %s --target=x86-64-v3-vnni --pass-pipeline=store-unsigned | filecheck %s
// A buffer that is multiplied becomes unsigned, and a zero point of -128 vanishes. The output keeps its type.
loop.kernel @first (in x: i8[4], out y: i8[4]) {
  loop.for j < 4 parallel { loop.store y[j] = x[j] }
}
loop.kernel @second (in x: i8[4], out y: i8[4]) {
  loop.for j < 4 parallel { loop.store y[j] = i8((i32(x[j]) - i32(-128)) * i32(3)) }
}
loop.program (i8[4] as "x") -> (i8[4] as "y") {
  loop.buffer t : i8[4]
  loop.call @first(input_0, t)
  loop.call @second(t, output_0)
}
// CHECK: @first (in x: i8[4], out y: u8[4])
// CHECK: y[j] = u8(i32(x[j]) + i32(128))
// CHECK: @second (in x: u8[4], out y: i8[4])
// CHECK: y[j] = i8(i32(x[j]) * i32(3))
// CHECK: loop.buffer t : u8[4]
