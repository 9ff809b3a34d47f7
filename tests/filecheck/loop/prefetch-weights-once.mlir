// RUN: onnx-opt %s --target=x86-64-v3 --pass-pipeline=lower-to-tensor,fold-constants{growth=9000000},assign-layouts,lower-to-loops,tile,vectorize,unroll-and-jam,prefetch-weights | filecheck %s
// In a model of 8 MB, a single row fetches each line of its weights a page ahead. Several tiles of rows fetch panels.
strata.graph (%row: f32[1,256], %x: f32[24,256]) {
  %shape = strata.constant i64[2] [256, 4352]
  %first = strata.constant f32[] [0.0]
  %end = strata.constant f32[] [1114112.0]
  %step = strata.constant f32[] [1.0]
  %all = onnx.Range(%first, %end, %step) : f32[1114112]
  %w = onnx.Reshape(%all, %shape) : f32[256,4352]
  %y = onnx.MatMul(%row, %w) : f32[1,4352]
  %z = onnx.MatMul(%x, %w) : f32[24,4352]
  strata.return %y, %z
}
// CHECK:      loop.for k0 < 256 reduce
// CHECK-NEXT:   loop.for line < {{[0-9]+}} unroll
// CHECK-NEXT:     loop.prefetch panels[{{.*}}line * 16 + 1024]
// CHECK:      loop.kernel
// CHECK-NOT:  loop.for line
// CHECK:      loop.prefetch panels[panels_ahead[]]
