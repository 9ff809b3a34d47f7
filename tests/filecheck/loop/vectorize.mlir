// RUN: onnx-opt %s --target=x86-64-v3 --pass-pipeline=vectorize | filecheck %s
// Contiguous accesses become vectors of the loop's length; a strided load goes lane by lane.
loop.kernel @k (in x: f32[10], in s: f32[1], out y: f32[5]) {
  loop.for l < 5 vector { loop.store y[l] = exp(x[l]) * s[0] - x[2 * l] }
}
// CHECK:      loop.for l < 5 {
// CHECK-NEXT:   loop.store lanes1[l] = x[l * 2]
// CHECK:      y[0 : 5 of 8] = exp(x[0 : 5 of 8]) * f32x8(s[0]) - lanes1[0 : 5 of 8]

// A single element gets the same function as a vector.
loop.kernel @single (in x: f32[1], out y: f32[1]) { loop.store y[0] = tanh(x[0]) }
// CHECK:      y[0] = lane(tanh(f32x8(x[0])), 0)

// Where the lanes would take different branches, the loop stays a loop.
loop.kernel @diverging (in x: f32[8], out y: f32[8]) {
  loop.for l < 8 vector { loop.if x[l] < 0.0 { loop.store y[l] = x[l] } }
}
// CHECK:      loop.for l < 8 {
// CHECK-NEXT:   loop.if x[l] < 0.0
