// RUN: onnx-opt %s --pass-pipeline=lower-to-tensor | filecheck %s
// An op becomes its formula, which keeps the names of its value and its node.
strata.graph (%a: f32[2,3], %b: f32[3,4]) {
  %y = onnx.MatMul(%a, %b) : f32[2,4] as "y" from 7 MatMul "head/fc"
  strata.return %y
}
// CHECK:      tensor.compute (i0 < 2, i1 < 4) reduce(k0 < 3) -> (f32[2,4]) as "y" from 7 MatMul "head/fc"
// CHECK-NEXT:   yield [i0, i1] = sum(k0: %a[i0, k0] * %b[k0, i1])
