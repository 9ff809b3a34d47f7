// RUN: onnx-opt %s --target=generic --pass-pipeline=unroll-and-jam | filecheck %s
// A tile's loops are marked for the C compiler, and one that works in place loads everything before it stores.
loop.kernel @k (in x: f32[40], in w: f32[80], in r: f32[32], out y: f32[32] reuses(r)) {
  loop.for u < 4 jam { loop.for v < 8 jam {
    loop.local acc : f32[]
    loop.store acc[] = 0.0
    loop.for k < 10 reduce { loop.store acc[] = acc[] + x[u * 10 + k] * w[k * 8 + v] }
    loop.store y[u * 8 + v] = acc[] + r[u * 8 + v]
  } }
}
// CHECK:      loop.for k < 10 reduce {
// CHECK-NEXT:   loop.for u < 4 rows {
// CHECK-NEXT:     loop.for v < 8 lanes {
// CHECK:      y_tile[u, v] = acc[u, v] + r[u * 8 + v]
// CHECK:      loop.for v < 8 lanes {
// CHECK-NEXT:   y[u * 8 + v] = y_tile[u, v]
