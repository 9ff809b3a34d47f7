// RUN: onnx-opt %s --pass-pipeline=fuse-arithmetic | filecheck %s
// Pairs on floats are fused. A result that is read twice, and arithmetic on integers, stay.
strata.graph (%x: f32[5], %y: f32[5], %z: f32[5], %n: i64[5]) {
  %sum = onnx.Add(%x, %y) : f32[5]
  %a = onnx.Mul(%z, %sum) : f32[5]
  %product = onnx.Mul(%a, %y) : f32[5]
  %b = onnx.Sub(%z, %product) : f32[5]
  %c = onnx.Add(%b, %x) : f32[5]
  %d = onnx.Add(%y, %b) : f32[5]
  %twice = onnx.Sub(%c, %d) : f32[5]
  %e = onnx.Mul(%twice, %z) : f32[5]
  %m = onnx.Add(%n, %n) : i64[5]
  %k = onnx.Mul(%m, %n) : i64[5]
  strata.return %e, %twice, %k
}
// CHECK:      onnx.onnx_extended.ortops.optim.cuda.AddMul(%x, %y, %z)
// CHECK-NEXT: cuda.MulSub(%{{.+}}, %y, %z) {negative = 1}
// CHECK-NEXT: cuda.AddSharedInput(%{{.+}}, %x, %y)
// CHECK-NEXT: %twice = onnx.Sub(
// CHECK-NEXT: onnx.Mul(%twice, %z)
// CHECK-NEXT: onnx.Add(%n, %n)
// CHECK-NEXT: onnx.Mul(%m, %n)
