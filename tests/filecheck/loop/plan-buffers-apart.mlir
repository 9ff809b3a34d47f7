// RUN: onnx-opt %s --pass-pipeline='plan-buffers{overlap=true}' --split-input-file | filecheck %s
// C may reorder accesses of different types, so a float and an int never share a byte within a kernel.
loop.kernel @cast (in x: f32[16], out y: i32[16]) { loop.for i < 16 parallel { loop.store y[i] = i32(x[i]) } }
loop.program (f32[1] as "x") -> (i32[1] as "y") {
  loop.buffer a : f32[16]
  loop.buffer b : i32[16]
  loop.store a[0] = input_0[0]
  loop.call @cast(a, b)
  loop.store output_0[0] = b[0]
}
// CHECK:      loop.buffer a : f32[16] at 0
// CHECK-NEXT: loop.buffer b : i32[16] at 64

// -----
// The next turn of the loop reads `a` again, so `b` neither replaces it nor overlaps it.
loop.kernel @neg (in x: f32[16], out y: f32[16] reuses(x)) { loop.for i < 16 parallel { loop.store y[i] = -x[i] } }
loop.program (f32[16] as "x") -> (f32[16] as "y") {
  loop.buffer a : f32[16]
  loop.call @neg(input_0, a)
  loop.for turn < 2 {
    loop.buffer b : f32[16]
    loop.call @neg(a, b)
    loop.call @neg(b, output_0)
  }
}
// CHECK:      loop.buffer a : f32[16] at 0
// CHECK:      loop.buffer b : f32[16] at 64
