// RUN: onnx-opt %s --target=x86-64-v3 --pass-pipeline=lower-to-tensor,fold-constants{growth=4000000},assign-layouts,lower-to-loops,tile,vectorize,unroll-and-jam,prefetch-weights | filecheck %s
// While four tiles of rows go through a panel of 256 by 16 weights, each of their steps fetches 4 of the next panel's.
// A single row reads each weight once, and has no time to spare.
strata.graph (%x: f32[24,256], %row: f32[1,256]) {
  %shape = strata.constant i64[2] [256, 2048]
  %first = strata.constant f32[] [0.0]
  %end = strata.constant f32[] [524288.0]
  %step = strata.constant f32[] [1.0]
  %all = onnx.Range(%first, %end, %step) : f32[524288]
  %w = onnx.Reshape(%all, %shape) : f32[256,2048]
  %y = onnx.MatMul(%x, %w) : f32[24,2048]
  %z = onnx.MatMul(%row, %w) : f32[1,2048]
  strata.return %y, %z
}
// CHECK:      loop.store panels_ahead[] = i1 * 4096 + 4096
// CHECK:      loop.store panels_pace[] = 4
// CHECK:      loop.for k0 < 256 reduce
// CHECK-NEXT:   loop.prefetch panels[panels_ahead[]]
// CHECK-NEXT:   loop.store panels_ahead[] = {{.*}}panels_pace[]
// CHECK:      loop.kernel
// CHECK-NOT:  loop.prefetch
