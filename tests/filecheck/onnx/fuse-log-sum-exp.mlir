// RUN: onnx-opt %s --pass-pipeline=fuse-log-sum-exp | filecheck %s
// The sum of powers that are shifted by their peak is fused. One that may overflow stays as it is written.
strata.graph (%x: f32[5]) {
  %peak = onnx.ReduceMax(%x) : f32[1]
  %shifted = onnx.Sub(%x, %peak) : f32[5]
  %powers = onnx.Exp(%shifted) : f32[5]
  %total = onnx.ReduceSum(%powers) : f32[1]
  %a = onnx.Log(%total) : f32[1]
  %large = onnx.Exp(%x) : f32[5]
  %sum = onnx.ReduceSum(%large) : f32[1]
  %b = onnx.Log(%sum) : f32[1]
  strata.return %a, %b
}
// CHECK:      %shifted = onnx.Sub(
// CHECK-NEXT: onnx.ReduceLogSumExp(%shifted)
// CHECK:      %b = onnx.Log(%sum)
