// RUN: onnx-opt %s --target=x86-64-v3 --pass-pipeline=tile | filecheck %s
// A nest that reads down and writes across goes in square tiles. One that does both across needs none.
loop.kernel @crossing (in x: f32[16,16], out y: f32[16,16]) {
  loop.for i < 16 parallel { loop.for j < 16 parallel { loop.store y[i * 16 + j] = x[j * 16 + i] + 1.0 } }
}
loop.kernel @straight (in x: f32[16,16], out y: f32[16,16]) {
  loop.for i < 16 parallel { loop.for j < 16 parallel { loop.store y[i * 16 + j] = x[i * 16 + j] + 1.0 } }
}
loop.program (f32[16,16] as "x") -> (f32[16,16] as "y", f32[16,16] as "z") {
  loop.call @crossing(input_0, output_0)
  loop.call @straight(input_0, output_1)
}
// CHECK:      loop.kernel @crossing
// CHECK:      zip_low(
// CHECK:      loop.kernel @straight
// CHECK-NOT:  zip_low(
