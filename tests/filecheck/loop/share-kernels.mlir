// RUN: onnx-opt %s --pass-pipeline=share-kernels | filecheck %s
// Equal kernels become one; one with another literal stays.
loop.kernel @a (out y: f32[1]) { loop.store y[0] = 0.0 }
loop.kernel @b (out y: f32[1]) { loop.store y[0] = 0.0 }
loop.kernel @c (out y: f32[1]) { loop.store y[0] = -0.0 }
loop.program () -> (f32[1] as "p", f32[1] as "q") {
  loop.call @b(output_0)
  loop.call @c(output_1)
}
// CHECK-NOT:  loop.kernel @b
// CHECK:      loop.call @a(output_0)
// CHECK-NEXT: loop.call @c(output_1)
