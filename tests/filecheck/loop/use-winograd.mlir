// RUN: onnx-opt %s --target=x86-64-v4 --pass-pipeline=lower-to-tensor,fold-constants{growth=1000000},fuse-elementwise,assign-layouts,lower-to-loops,use-winograd | filecheck %s
// A 3 by 3 convolution becomes products at 36 points. With a stride of 2 it stays as it is.
strata.graph (%x: f32[1,16,16,32]) {
  %shape = strata.constant i64[4] [32, 32, 3, 3]
  %first = strata.constant f32[] [0.0]
  %end = strata.constant f32[] [9216.0]
  %step = strata.constant f32[] [1.0]
  %all = onnx.Range(%first, %end, %step) : f32[9216]
  %w = onnx.Reshape(%all, %shape) : f32[32,32,3,3]
  %t = onnx.Transpose(%x) {perm = [0, 3, 1, 2]} : f32[1,32,16,16]
  %y = onnx.Conv(%t, %w) {pads = [1, 1, 1, 1]} : f32[1,32,16,16]
  %z = onnx.Conv(%y, %w) {strides = [2, 2]} : f32[1,32,7,7]
  strata.return %z
}
// CHECK:      loop.kernel {{.*}} in panels: f32[1,32,1152]
// CHECK:        loop.for point < 36
// CHECK:      loop.kernel
// CHECK-NOT:    factors
// CHECK:      loop.program
