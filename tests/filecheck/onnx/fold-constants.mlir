// RUN: onnx-opt %s --pass-pipeline=fold-constants | filecheck %s
// An op on constants becomes its value; a broadcast that would be much larger stays.
strata.graph () {
  %a = strata.constant f32[2] [1.0, -0.0]
  %b = onnx.Neg(%a) : f32[2]
  %shape = strata.constant i64[2] [4096, 2]
  %wide = onnx.Expand(%b, %shape) : f32[4096,2]
  strata.return %wide
}
// CHECK-NOT:  onnx.Neg
// CHECK:      %[[B:.+]] = strata.constant f32[2] [-1.0, 0.0]
// CHECK:      onnx.Expand(%[[B]], %shape)
