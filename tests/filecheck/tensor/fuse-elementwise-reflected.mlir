// RUN: onnx-opt %s --target=x86-64-v3 --pass-pipeline=lower-to-tensor,fuse-elementwise | filecheck %s
// RUN: onnx-opt %s --target=cortex-m4 --pass-pipeline=lower-to-tensor,fuse-elementwise | filecheck %s --check-prefix=SMALL
// Reflected padding is copied for a convolution, except where memory is scarce.
strata.graph (%x: f32[1,2,8], %w: f32[4,2,3]) {
  %pads = strata.constant i64[6] [0, 0, 1, 0, 0, 1]
  %p = onnx.Pad(%x, %pads) {mode = "reflect"} : f32[1,2,10]
  %y = onnx.Conv(%p, %w) : f32[1,4,8]
  strata.return %y
}
// CHECK:     -> (f32[1,2,10])
// CHECK:     -> (f32[1,4,8])
// SMALL-NOT: -> (f32[1,2,10])
// SMALL:     -> (f32[1,4,8])
