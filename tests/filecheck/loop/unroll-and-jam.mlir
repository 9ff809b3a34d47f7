// RUN: onnx-opt %s --target=x86-64-v3 --pass-pipeline=unroll-and-jam | filecheck %s
// The jammed loop moves inside the reduction, with an accumulator for each step.
loop.kernel @k (in x: f32[40], out y: f32[4]) {
  loop.for u < 4 jam {
    loop.local acc : f32[]
    loop.store acc[] = 0.0
    loop.for k < 10 reduce { loop.store acc[] = acc[] + x[u * 10 + k] }
    loop.store y[u] = acc[]
  }
}
// CHECK:      loop.local acc : f32[4]
// CHECK:      loop.for k < 10 reduce {
// CHECK-NEXT:   loop.for u < 4 unroll {
// CHECK-NEXT:     acc[u] = acc[u] + x[u * 10 + k]

// A loop that is only parallel stays around its reduction.
loop.kernel @plain (in x: f32[40], out y: f32[4]) {
  loop.for u < 4 parallel {
    loop.local acc : f32[]
    loop.store acc[] = 0.0
    loop.for k < 10 reduce { loop.store acc[] = acc[] + x[u * 10 + k] }
    loop.store y[u] = acc[]
  }
}
// CHECK:      loop.for u < 4 parallel {
// CHECK-NEXT:   loop.local acc : f32[]
