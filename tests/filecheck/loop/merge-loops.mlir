// RUN: onnx-opt %s --pass-pipeline=merge-loops | filecheck %s
// Rows and columns merge; the channels do not, since the bias tells them apart.
loop.kernel @k (in x: f32[60], in b: f32[5], out y: f32[60]) {
  loop.for h < 3 parallel { loop.for w < 4 parallel { loop.for c < 5 parallel {
    loop.store y[h * 20 + w * 5 + c] = x[h * 20 + w * 5 + c] + b[c]
  } } }
}
// CHECK:      loop.for w < 12 parallel
// CHECK-NEXT:   loop.for c < 5 parallel
// CHECK-NEXT:     y[w * 5 + c] =

// An index that is stored as a value tells its counters apart as an address does.
loop.kernel @places (out y: index[12]) {
  loop.for h < 3 parallel { loop.for w < 4 parallel { loop.store y[h * 4 + w] = w * 3 + h } }
}
// CHECK:      loop.for h < 3 parallel
// CHECK-NEXT:   loop.for w < 4 parallel
