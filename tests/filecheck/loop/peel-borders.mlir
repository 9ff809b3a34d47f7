// RUN: onnx-opt %s --pass-pipeline=peel-borders | filecheck %s
// Only the first tile can read before the start, so only it keeps the test.
loop.kernel @k (in x: f32[16], out y: f32[16]) {
  loop.for i < 4 parallel { loop.for u < 4 jam {
    loop.store y[i * 4 + u] = x[i * 4 + u - 1 if i * 4 + u >= 1]
  } }
}
// CHECK: y[u] = x[u - 1 if u >= 1]
// CHECK: loop.for i < 3 parallel
// CHECK: y[i * 4 + u + 4] = x[i * 4 + u + 3]
