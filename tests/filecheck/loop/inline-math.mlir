// RUN: onnx-opt %s --pass-pipeline=inline-math | filecheck %s
// RUN: onnx-opt %s --strict-float --pass-pipeline=inline-math | filecheck %s --check-prefix=STRICT
// Functions of floats become plain arithmetic. Those of doubles stay calls.
loop.kernel @k (in x: f32[8], in d: f64[8], out y: f32[8], out z: f64[8]) {
  loop.for i < 8 jam {
    loop.store y[i] = exp(tanh(x[i]))
    loop.store z[i] = exp(d[i])
  }
}
// CHECK:      y[i] = plain_exp(plain_tanh(x[i]))
// CHECK-NEXT: z[i] = exp(d[i])
// STRICT:     y[i] = exp(tanh(x[i]))

// A kernel without tiles follows for those functions alone.
loop.kernel @single (in x: f32[1], out y: f32[1]) { loop.store y[0] = exp(erf(x[0])) }
// CHECK:      y[0] = plain_exp(erf(x[0]))
