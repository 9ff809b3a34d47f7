// RUN: onnx-opt %s --pass-pipeline='plan-buffers{overlap=true}' | filecheck %s
// RUN: onnx-opt %s --pass-pipeline=plan-buffers | filecheck %s --check-prefix=APART
// A window looks one element back, so `b` may start a little below `a`. Its kernel loses `restrict`, and its loop must
// then run in order. `c` is small enough to stand apart, so the kernel that makes it loses nothing.
loop.kernel @fill (in x: f32[1], out y: f32[64]) { loop.for i < 64 parallel { loop.store y[i] = x[0] } }
loop.kernel @window (in x: f32[64], out y: f32[64]) {
  loop.for i < 64 parallel { loop.store y[i] = x[max(i - 1, 0)] + x[i] }
}
loop.kernel @head (in x: f32[64], out y: f32[4]) { loop.for i < 4 parallel { loop.store y[i] = x[i] } }
loop.program (f32[1] as "x") -> (f32[1] as "y") {
  loop.buffer a : f32[64]
  loop.buffer b : f32[64]
  loop.buffer c : f32[4]
  loop.call @fill(input_0, a)
  loop.call @window(a, b)
  loop.call @head(b, c)
  loop.store output_0[0] = c[3]
}
// CHECK:      @window (in x: f32[64], out y: f32[64])
// CHECK-NEXT:   loop.for i < 64 {
// CHECK:      @head (in x: f32[64] restrict, out y: f32[4] restrict)
// CHECK-NEXT:   loop.for i < 4 parallel {
// CHECK:      loop.buffer a : f32[64] at 16
// CHECK-NEXT: loop.buffer b : f32[64] at 0
// CHECK-NEXT: loop.buffer c : f32[4] at 256

// APART:      @window (in x: f32[64] restrict, out y: f32[64] restrict)
// APART-NEXT:   loop.for i < 64 parallel {
// APART:      loop.buffer a : f32[64] at 0
// APART-NEXT: loop.buffer b : f32[64] at 256
