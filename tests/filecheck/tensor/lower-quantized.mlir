// RUN: onnx-opt %s --split-input-file --pass-pipeline=lower-to-tensor,lower-quantized | filecheck %s
// A product between a dequantisation and a quantisation is a sum of integers, and is scaled in integers.
strata.graph (%x: i8[1,3]) {
  %scale = strata.constant f32[] [0.3]
  %zero = strata.constant i8[] [5]
  %w = strata.constant i8[3,2] [1, 2, 3, 4, 5, 6]
  %a = onnx.DequantizeLinear(%x, %scale, %zero) : f32[1,3]
  %b = onnx.DequantizeLinear(%w, %scale) : f32[3,2]
  %p = onnx.MatMul(%a, %b) : f32[1,2]
  %y = onnx.QuantizeLinear(%p, %scale, %zero) : i8[1,2]
  strata.return %y
}
// The scale is 0.3 * 2^22. The addend is the zero point and a half, for rounding.
// CHECK-NOT: f32
// CHECK:     sum(k0: (i32(%x[0, k0]) - i32(5)) * i32(%w[k0, i0]))
// CHECK:     i8(clamp(shr(%{{.+}}[i0] * i32(1258291) + i32(23068672), i32(22)), i32(-128), i32(127)))
// -----
// Another function of one byte is a table.
strata.graph (%x: i8[4]) {
  %scale = strata.constant f32[] [0.05]
  %zero = strata.constant i8[] [0]
  %a = onnx.DequantizeLinear(%x, %scale, %zero) : f32[4]
  %t = onnx.Tanh(%a) : f32[4]
  %y = onnx.QuantizeLinear(%t, %scale, %zero) : i8[4]
  strata.return %y
}
// CHECK-NOT: tanh
// CHECK:     %[[TABLE:.+]] = strata.constant i8[{{[0-9]+}}]
// CHECK:     yield [i0] = %[[TABLE]][
// -----
// A function of two stays in floats, and is named.
strata.graph (%x: i8[4], %z: i8[4]) {
  %scale = strata.constant f32[] [0.05]
  %zero = strata.constant i8[] [0]
  %a = onnx.DequantizeLinear(%x, %scale, %zero) : f32[4]
  %b = onnx.DequantizeLinear(%z, %scale, %zero) : f32[4]
  %t = onnx.Pow(%a, %b) : f32[4] from 2 Pow "power"
  %y = onnx.QuantizeLinear(%t, %scale, %zero) : i8[4]
  strata.return %y
}
// CHECK: strata.float_nodes = {{.*}}power
// CHECK: pow(
