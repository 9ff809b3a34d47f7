// RUN: onnx-opt %s --pass-pipeline=infer-types | filecheck %s
// Shapes come from the formulas, as expressions where a dimension is open. A node with no formula keeps its type.
strata.graph symbols(@n in 4 to 64) (%x: f32[1,3,@n], %w: f32[8,3,3]) {
  %y = onnx.Conv(%x, %w) {strides = [2], pads = [1, 1]} : ?
  %z = onnx.custom.Mystery(%y) : f32[7]
  strata.return %y, %z
}
// CHECK: onnx.Conv{{.*}} : f32[1,8,(@n - 1) floordiv 2 + 1]
// CHECK: Mystery(%y) : f32[7]
