// RUN: onnx-opt %s --target=x86-64-v3 --pass-pipeline=tile | filecheck %s
// A product gets a tile of rows by vectors. A sum along rows gets partial sums in lanes.
loop.kernel @product (in x: f32[120], in w: f32[160], out y: f32[192]) {
  loop.for i < 12 parallel { loop.for j < 16 parallel {
    loop.local acc : f32[]
    loop.store acc[] = 0.0
    loop.for k < 10 reduce { loop.store acc[] = acc[] + x[i * 10 + k] * w[k * 16 + j] }
    loop.store y[i * 16 + j] = acc[]
  } }
}
// CHECK:      loop.for i < 2 parallel
// CHECK:        loop.for u < 6 jam
// CHECK-NEXT:     loop.for v < 2 jam
// CHECK-NEXT:       loop.for l < 8 vector
loop.kernel @row (in x: f32[20], out y: f32[1]) {
  loop.local acc : f32[]
  loop.store acc[] = 0.0
  loop.for k < 20 reduce { loop.store acc[] = acc[] + x[k] }
  loop.store y[0] = acc[]
}
// CHECK:      loop.for l < 8 vector
// CHECK:        part[] = part[] + x[k * 8 + l]
// CHECK:        part[] = part[] + x[l + 16 if l < 4]
// CHECK-NEXT:   acc[] = acc[] + part[]

// A loop whose steps must run in order stays as it is.
loop.kernel @scan (in x: f32[16], out y: f32[17]) { loop.for i < 16 { loop.store y[i + 1] = y[i] + x[i] } }
// CHECK:      @scan
// CHECK-NEXT:   loop.for i < 16 {
// CHECK-NEXT:     y[i + 1] = y[i] + x[i]
