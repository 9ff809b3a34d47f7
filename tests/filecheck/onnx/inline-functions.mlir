// RUN: onnx-opt %s --pass-pipeline=inline-functions | filecheck %s
// A call becomes the function's nodes, and its result keeps its name. A node of that domain with no body stays.
strata.graph (%x: f32[2]) {
  %y = onnx.local.Twice(%x) function(%a: f32[2]) {
    %sum = onnx.Add(%a, %a) : f32[2]
    strata.return %sum
  } : f32[2] as "y"
  %z = onnx.local.Mystery(%y) : f32[2]
  strata.return %z
}
// CHECK-NOT: Twice
// CHECK:     onnx.Add(%x, %x) : f32[2] as "y"
// CHECK:     onnx.local.Mystery(%y)
