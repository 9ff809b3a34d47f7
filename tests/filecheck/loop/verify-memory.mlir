// RUN: sed s/OFFSET/0/ %s | onnx-opt --pass-pipeline=verify-memory | filecheck %s
// RUN: (! sed s/OFFSET/8/ %s | onnx-opt --pass-pipeline=verify-memory 2>&1) | filecheck %s --check-prefix=AHEAD
// A result may follow its dying operand through memory, and may not run ahead of it.
loop.kernel @neg (in x: f32[4], out y: f32[4]) { loop.for i < 4 { loop.store y[i] = -x[i] } }
loop.program (f32[4] as "x") -> (f32[4] as "y") {
  loop.buffer a : f32[4] at 4
  loop.buffer b : f32[4] at OFFSET
  loop.call @neg(input_0, a)
  loop.call @neg(a, b)
  loop.call @neg(b, output_0)
}
// CHECK: loop.buffer b : f32[4] at 0
// AHEAD: buffers 'a' and 'b' overlap while both are live, in @neg
