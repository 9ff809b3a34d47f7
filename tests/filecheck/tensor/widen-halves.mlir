// RUN: onnx-opt %s --pass-pipeline=lower-to-tensor,widen-halves,fuse-elementwise | filecheck %s
// The square stays float32 on its way to the root. The model's own Cast rounds, and so does the output.
strata.graph (%x: f16[8], %z: f32[8]) {
  %s = onnx.Mul(%x, %x) : f16[8] from 0 Mul ""
  %h = onnx.Cast(%z) {to = 10} : f16[8] from 1 Cast ""
  %r = onnx.Sqrt(%s) : f16[8] from 2 Sqrt ""
  %y = onnx.Add(%r, %h) : f16[8] from 3 Add ""
  strata.return %y
}
// CHECK: yield [i0] = f16(round_half(sqrt(round_half(e0 * e0))) + f32(f16(%z[i0])))
