// RUN: onnx-opt %s --pass-pipeline=order-kernels --split-input-file | filecheck %s
// One branch is finished before the other starts, so that `a` and `b` can have the same memory.
loop.kernel @grow (in x: f32[1], out y: f32[64]) { loop.for i < 64 parallel { loop.store y[i] = x[0] } }
loop.program (f32[1] as "x") -> (f32[1] as "y", f32[1] as "z") {
  loop.buffer a : f32[64]
  loop.buffer b : f32[64]
  loop.call @grow(input_0, a)
  loop.call @grow(input_0, b)
  loop.store output_0[0] = a[63]
  loop.store output_1[0] = b[63]
}
// CHECK:      loop.buffer a
// CHECK-NEXT: loop.call @grow(input_0, a)
// CHECK-NEXT: loop.store output_0[0] = a[63]
// CHECK-NEXT: loop.buffer b
// CHECK-NEXT: loop.call @grow(input_0, b)

// -----
// Nothing moves ahead of a check, so `a` cannot be finished with before `b` is made.
loop.kernel @grow (in x: f32[1], out y: f32[64]) { loop.for i < 64 parallel { loop.store y[i] = x[0] } }
loop.program (f32[1] as "x") -> (f32[1] as "y", f32[1] as "z") {
  loop.buffer a : f32[64]
  loop.buffer b : f32[64]
  loop.call @grow(input_0, a)
  loop.check a[0] < 1.0 else SHAPE "too large"
  loop.call @grow(input_0, b)
  loop.check b[0] < 2.0 else SHAPE "far too large"
  loop.store output_0[0] = a[63]
  loop.store output_1[0] = b[63]
}
// CHECK:      loop.check a[0]
// CHECK-NEXT: loop.call @grow(input_0, b)
// CHECK-NEXT: loop.check b[0]
// CHECK-NEXT: loop.store output_0[0] = a[63]

// -----
// Two stores to one buffer keep their order, so here it is the kernel that makes `a` which moves.
loop.kernel @grow (in x: f32[1], out y: f32[64]) { loop.for i < 64 parallel { loop.store y[i] = x[0] } }
loop.program (f32[1] as "x") -> (f32[1] as "y") {
  loop.buffer a : f32[64]
  loop.buffer b : f32[64]
  loop.call @grow(input_0, a)
  loop.call @grow(input_0, b)
  loop.store output_0[0] = b[63]
  loop.store output_0[0] = a[63]
}
// CHECK:      loop.call @grow(input_0, b)
// CHECK-NEXT: loop.store output_0[0] = b[63]
// CHECK:      loop.call @grow(input_0, a)
// CHECK-NEXT: loop.store output_0[0] = a[63]
