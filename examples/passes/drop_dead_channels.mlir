// RUN: onnx-opt %s --load-plugin=%S/drop_dead_channels.py --pass-pipeline=drop-dead-channels | filecheck %s
// A channel that the second Conv weighs by zero is not computed; one that is also an output stays.
strata.graph (%x: f32[1,1,4]) {
  %w = strata.constant f32[3,1,1] [1.0, 2.0, 3.0]
  %v = strata.constant f32[1,3,1] [4.0, 0.0, 6.0]
  %a = onnx.Conv(%x, %w) : f32[1,3,4]
  %r = onnx.Relu(%a) : f32[1,3,4]
  %y = onnx.Conv(%r, %v) : f32[1,1,4]
  %shared = onnx.Conv(%x, %w) : f32[1,3,4]
  %z = onnx.Conv(%shared, %v) : f32[1,1,4]
  strata.return %y, %shared, %z
}
// CHECK:      strata.constant f32[2,1,1] [1.0, 3.0]
// CHECK:      onnx.Relu({{.+}}) : f32[1,2,4]
// CHECK-NEXT: strata.constant f32[1,2,1] [4.0, 6.0]
// CHECK:      %shared = onnx.Conv(%x, %w) : f32[1,3,4]
// CHECK-NEXT: onnx.Conv(%shared, %v)
