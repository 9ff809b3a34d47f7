// RUN: onnx-opt %s --target=generic --pass-pipeline=tile | filecheck %s
// RUN: onnx-opt %s --target=generic --strict-float --pass-pipeline=tile | filecheck %s --check-prefix=STRICT
// A long sum of floats gets an array of partial sums. One of integers is left to the C compiler.
loop.kernel @floats (in x: f32[43], out y: f32[1]) {
  loop.local acc : f32[]
  loop.store acc[] = 0.0
  loop.for k < 43 reduce { loop.store acc[] = acc[] + x[k] }
  loop.store y[0] = acc[]
}
// CHECK:      loop.local part : f32[8]
// CHECK:      loop.for k < 5 reduce {
// CHECK-NEXT:   loop.for l < 8 lanes {
// CHECK-NEXT:     part[l] = part[l] + x[k * 8 + l]
// CHECK:      loop.for l < 3 lanes {
// CHECK-NEXT:   part[l] = part[l] + x[l + 40]
// STRICT-NOT: part
loop.kernel @integers (in x: i32[43], out y: i32[1]) {
  loop.local acc : i32[]
  loop.store acc[] = i32(0)
  loop.for k < 43 reduce { loop.store acc[] = acc[] + x[k] }
  loop.store y[0] = acc[]
}
// CHECK:      @integers
// CHECK-NOT:  part
