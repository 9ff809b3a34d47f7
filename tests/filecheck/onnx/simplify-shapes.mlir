// RUN: onnx-opt %s --pass-pipeline=simplify-shapes | filecheck %s
// An exporter's chain becomes one list of extents; an extent that is data stays.
strata.graph symbols(@n in 1 to 8) (%x: f32[@n,6], %k: i64[1]) {
  %shape = onnx.Shape(%x) : i64[2]
  %zero = strata.constant i64[1] [0]
  %rows = onnx.Gather(%shape, %zero) : i64[1]
  %rest = strata.constant i64[2] [2, 3]
  %new = onnx.Concat(%rows, %rest) {axis = 0} : i64[3]
  %y = onnx.Reshape(%x, %new) : f32[@n,2,3]
  %mixed = onnx.Concat(%rows, %k) {axis = 0} : i64[2]
  strata.return %y, %mixed
}
// CHECK-NOT:  onnx.Shape
// CHECK:      %[[NEW:.+]] = strata.shape i64[3] [@n, 2, 3]
// CHECK-NEXT: onnx.Reshape(%x, %[[NEW]])
// CHECK-NEXT: onnx.Concat
