// RUN: onnx-opt %s --target=cortex-m4 --pass-pipeline=use-dot-products | filecheck %s
// Constant weights are stored in the dot product's order, and each sum starts as the zero point's share: -5 times its
// column's total. A product of two variables stays as it is.
loop.kernel @constant (in x: i8[4], in w: i8[4,2], out y: i32[2]) {
  loop.for j < 2 parallel {
    loop.local acc : i32[]
    loop.store acc[] = i32(0)
    loop.for k < 4 reduce { loop.store acc[] = acc[] + (i32(x[k]) - i32(5)) * i32(w[k * 2 + j]) }
    loop.store y[j] = acc[]
  }
}
loop.kernel @variable (in x: i8[4], in v: i8[4,2], out y: i32[2]) {
  loop.for j < 2 parallel {
    loop.local acc : i32[]
    loop.store acc[] = i32(0)
    loop.for k < 4 reduce { loop.store acc[] = acc[] + i32(x[k]) * i32(v[k * 2 + j]) }
    loop.store y[j] = acc[]
  }
}
loop.program (i8[4] as "x", i8[4,2] as "v") -> (i32[2] as "y", i32[2] as "z") {
  loop.weight w : i8[4,2] [1, 10, 2, 20, 3, 30, 4, 40]
  loop.call @constant(input_0, w, output_0)
  loop.call @variable(input_0, input_1, output_1)
}
// CHECK:      loop.kernel @constant
// CHECK:      dot(
// CHECK:      loop.kernel @variable
// CHECK-NOT:  dot(
// CHECK:      loop.program
// CHECK-NEXT: loop.weight constant_panels : i8[1,2,4] [1, 3, 2, 4, 10, 30, 20, 40]
// CHECK-NEXT: loop.weight constant_starts : i32[1,2] [-50, -500]
