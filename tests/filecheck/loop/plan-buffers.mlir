// RUN: onnx-opt %s --pass-pipeline=plan-buffers | filecheck %s
// `b` cannot replace `a`, which is read later; `c` replaces `b`. Parameters that alias are not restrict.
loop.kernel @neg (in x: f32[4], out y: f32[4] reuses(x)) { loop.for i < 4 parallel { loop.store y[i] = -x[i] } }
loop.kernel @add (in p: f32[4], in q: f32[4], out y: f32[4]) { loop.for i < 4 parallel { loop.store y[i] = p[i] + q[i] } }
loop.program (f32[4] as "x") -> (f32[4] as "y") {
  loop.buffer a : f32[4]
  loop.buffer b : f32[4]
  loop.buffer c : f32[4]
  loop.call @neg(input_0, a)
  loop.call @neg(a, b)
  loop.call @neg(b, c)
  loop.call @add(a, c, output_0)
}
// CHECK:      @neg (in x: f32[4], out y: f32[4] reuses(x))
// CHECK:      @add (in p: f32[4] restrict,
// CHECK:      loop.buffer a : f32[4] at 0
// CHECK-NEXT: loop.buffer b : f32[4] at 16
// CHECK-NEXT: loop.buffer c : f32[4] at 16
