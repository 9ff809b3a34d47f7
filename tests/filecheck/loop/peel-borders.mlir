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
// Where the end is not known, a tile tests once whether all of it is inside.
loop.kernel @bounded symbols(@n in 1 to 4) (in x: f32[@n * 4], out y: f32[@n * 4]) {
  loop.for i < @n parallel { loop.for u < 4 jam {
    loop.store y[i * 4 + u] = x[i * 4 + u + 1 if i * 4 + u + 1 < @n * 4]
  } }
}
// CHECK: loop.if i < @n - 1
// CHECK:   y[i * 4 + u] = x[i * 4 + u + 1]
// CHECK: else
// A loop that holds no tile is not split.
loop.kernel @untiled (in x: f32[16], out y: f32[16]) { loop.for i < 16 parallel { loop.store y[i] = x[i - 1 if i >= 1] } }
// CHECK: loop.for i < 16 parallel
// CHECK:   y[i] = x[i - 1 if i >= 1]
