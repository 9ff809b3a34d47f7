builtin.module attributes {strata.format = 1 : i64, strata.settings = {target = "generic"}, onnx.opsets = {ai.onnx = 21 : i64, my = 1 : i64}, strata.model = {file = "model.onnx", sha256 = "ea513b90fc6620c3475a7629b822b0a64e51a1720ac2024c683c36c5eb88173d", graph = "graph", ir_version = 10 : i64, output_types = {y = "f32", best = "i64", places = "i64"}, subgraphs = {"6/body" = {inputs = [{i64 = []}, {bool = []}, {f32 = ["n", 3 : i64]}], outputs = [{bool = []}, {f32 = ["n", 3 : i64]}]}}}, strata.dimensions = {n = {image = 0 : i64}}} {
  strata.graph symbols(@n in 1 to 3, @"places.0" in 0 to 6) (%image: f32[@n,2,5,5] as "image", %picks: i64[2] as "picks", %trips: i64[] as "trips") -> ("y", "best", "places") {
    %one = strata.constant i64[1] [1] as "one"
    %step = strata.constant f32[] [0.5] as "step"
    %half = strata.constant f32[] [0.5] as "half"
    %zero = strata.constant f32[] [0.0] as "zero"
    %filters = strata.constant f32[4,2,3,3] stored "543af0cef159a80229e774c0" as "filters"
    %table = strata.constant i8[36,3] stored "1b4fbd2d206464f594c40067" as "table"
    %c = onnx.Conv(%image, %filters) {pads = [1, 1, 1, 1], strides = [2, 2]} : f32[@n,4,3,3] as "c" from 0 Conv ""
    %a = onnx.my.Leak(%c) function(%0: f32[@n,4,3,3]) {
      %1 = onnx.LeakyRelu(%0) {alpha = 0.25} : f32[@n,4,3,3] from "1/Leak/0" LeakyRelu ""
      strata.return %1
    } : f32[@n,4,3,3] as "a" from 1 Leak ""
    %f = onnx.Flatten(%a) : f32[@n,36] as "f" from 2 Flatten ""
    %q = onnx.QuantizeLinear(%f, %step) : u8[@n,36] as "q" from 3 QuantizeLinear ""
    %i = onnx.MatMulInteger(%q, %table) : i32[@n,3] as "i" from 4 MatMulInteger ""
    %d = onnx.DequantizeLinear(%i, %step) : f32[@n,3] as "d" from 5 DequantizeLinear ""
    %t = onnx.Loop(%trips, _, %d) body(%count: i64[], %go: bool[], %v: f32[@n,3]) {
      %on = onnx.Identity(%go) : bool[] as "on" from "6/body/0" Identity ""
      %w = onnx.Mul(%v, %half) : f32[@n,3] as "w" from "6/body/1" Mul ""
      strata.return %on, %w
    } : f32[@n,3] as "t" from 6 Loop ""
    %y = onnx.Softmax(%t) : f32[@n,3] as "y" from 7 Softmax ""
    %top, %best = onnx.TopK(%d, %one) : f32[@n,1], i64[@n,1] as "top", "best" from 8 TopK ""
    %g = onnx.Gather(%f, %picks) {axis = 1} : f32[@n,2] as "g" from 9 Gather ""
    %positive = onnx.Greater(%g, %zero) : bool[@n,2] as "positive" from 10 Greater ""
    %places = onnx.NonZero(%positive) : i64[2,@"places.0"] as "places" from 11 NonZero ""
    strata.return %y, %best, %places
  }
}
