// RUN: onnx-opt %s --pass-pipeline=merge-affine | filecheck %s
// RUN: onnx-opt %s --pass-pipeline=merge-affine --strict-float | filecheck %s --check-prefix=STRICT
// ((x + 2) * 4 - 2) / 2 is 2 x + 3. Adding and subtracting 2**23 rounds, and stays. So does a division by 3.
strata.graph (%x: f32[5]) {
  %two = strata.constant f32[] [2.0]
  %four = strata.constant f32[] [4.0]
  %a = onnx.Add(%x, %two) : f32[5]
  %b = onnx.Mul(%four, %a) : f32[5]
  %c = onnx.Sub(%b, %two) : f32[5]
  %y = onnx.Div(%c, %two) : f32[5]
  %big = strata.constant f32[] [8388608.0]
  %up = onnx.Add(%x, %big) : f32[5]
  %rounded = onnx.Sub(%up, %big) : f32[5]
  %three = strata.constant f32[] [3.0]
  %less = onnx.Sub(%x, %three) : f32[5]
  %third = onnx.Div(%less, %three) : f32[5]
  %count = onnx.Add(%third, %three) : f32[5]
  strata.return %y, %rounded, %count
}
// CHECK:      strata.constant f32[] [2.0]
// CHECK-NEXT: onnx.Mul(%x,
// CHECK-NEXT: strata.constant f32[] [3.0]
// CHECK-NEXT: onnx.Add(
// CHECK:      %rounded = onnx.Sub(%up, %big)
// CHECK:      %third = onnx.Div(%less, %three)
// STRICT:     onnx.Div
