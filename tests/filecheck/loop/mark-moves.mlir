// RUN: onnx-opt %s --pass-pipeline=mark-moves | onnx-opt | filecheck %s
// Bytes that are stored as they were loaded are a move. Floats fill their lanes, and stay a vector.
loop.kernel @copy (in x: i8[9], in f: f32[4], out y: i8[9], out g: f32[4]) {
  loop.store y[0 : 9] = x[0 : 9]
  loop.store g[0 : 4] = f[0 : 4]
}
// CHECK:      y[0 : 9] = x[0 : 9] move
// CHECK-NEXT: g[0 : 4] = f[0 : 4]{{$}}
