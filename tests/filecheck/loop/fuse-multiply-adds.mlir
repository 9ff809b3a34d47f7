// RUN: onnx-opt %s --pass-pipeline=fuse-multiply-adds | filecheck %s
// RUN: onnx-opt %s --strict-float --pass-pipeline=fuse-multiply-adds | filecheck %s --check-prefix=STRICT
// A step of a sum is fused. A product that is added to anything else is rounded first.
loop.kernel @k (in x: f32[8], in w: f32[8], out y: f32[1]) {
  loop.local acc : f32[]
  loop.store acc[] = 0.0
  loop.for k < 8 reduce { loop.store acc[] = acc[] + x[k] * w[k] }
  loop.store y[0] = x[0] + acc[] * x[1]
}
// CHECK:      acc[] = fma(x[k], w[k], acc[])
// CHECK:      y[0] = x[0] + acc[] * x[1]
// STRICT-NOT: fma
