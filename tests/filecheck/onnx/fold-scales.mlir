// RUN: onnx-opt %s --pass-pipeline=fold-scales | filecheck %s
// BatchNormalization goes into the Conv before it, but not where the Conv's own result is needed too.
// A box filter keeps its whole weights, whose sums can be exact.
strata.graph (%x: f32[1,1,4]) {
  %w = strata.constant f32[2,1,1] [1.0, 3.0]
  %v = strata.constant f32[2,1,1] [5.0, 7.0]
  %scale = strata.constant f32[2] [4.0, 8.0]
  %ones = strata.constant f32[2] [1.0, 1.0]
  %c = onnx.Conv(%x, %w) : f32[1,2,4]
  %y = onnx.BatchNormalization(%c, %scale, %ones, %ones, %ones) {epsilon = 3.0} : f32[1,2,4]
  %d = onnx.Conv(%x, %v) : f32[1,2,4]
  %z = onnx.BatchNormalization(%d, %scale, %ones, %ones, %ones) : f32[1,2,4]
  %three = strata.constant f32[] [3.0]
  %u = strata.constant f32[1,1,3] [1.0, 1.0, 1.0]
  %box = onnx.Conv(%x, %u) : f32[1,1,2]
  %mean = onnx.Div(%box, %three) : f32[1,1,2]
  strata.return %y, %d, %z, %mean
}
// CHECK:      %[[W:.+]] = strata.constant f32[2,1,1] [2.0, 12.0]
// CHECK-NEXT: %[[B:.+]] = strata.constant f32[2] [-1.0, -3.0]
// CHECK-NEXT: onnx.Conv(%x, %[[W]], %[[B]])
// CHECK-NEXT: %d = onnx.Conv(%x, %v)
// CHECK-NEXT: onnx.BatchNormalization(%d,
// CHECK:      %mean = onnx.Div(%box, %three)
