// RUN: onnx-opt %s --target=x86-64-v3 --pass-pipeline=unpack-nibbles | filecheck %s
// Eight codes become one word, first in its lowest bits. Weights that need more than four bits stay as they are.
loop.kernel @narrow (in x: f32[8], in w: u8[8,2], in s: f32[2], out y: f32[2]) {
  loop.for j < 2 parallel {
    loop.local acc : f32[]
    loop.store acc[] = 0.0
    loop.for k < 8 reduce { loop.store acc[] = acc[] + x[k] * (f32(i32(w[k * 2 + j]) - i32(8)) * s[j]) }
    loop.store y[j] = acc[]
  }
}
loop.kernel @wide (in x: f32[8], in w: u8[8,2], in s: f32[2], out y: f32[2]) {
  loop.for j < 2 parallel {
    loop.local acc : f32[]
    loop.store acc[] = 0.0
    loop.for k < 8 reduce { loop.store acc[] = acc[] + x[k] * (f32(i32(w[k * 2 + j]) - i32(8)) * s[j]) }
    loop.store y[j] = acc[]
  }
}
loop.program (f32[8] as "x") -> (f32[2] as "y", f32[2] as "z") {
  loop.weight v : u8[8,2] [15, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
  loop.weight w : u8[8,2] [16, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]
  loop.weight s : f32[2] [0.5, 2.0]
  loop.call @narrow(input_0, v, s, output_0)
  loop.call @wide(input_0, w, s, output_1)
}
// CHECK: loop.kernel @narrow (in x: f32[8], out y: f32[2], in codes: i32[1,8,1], in scales: f32[1,8,1])
// CHECK: loop.kernel @wide (in x: f32[8], in w: u8[8,2],
// CHECK: loop.weight narrow_codes : i32[1,8,1] [15, 16, 0, 0, 0, 0, 0, 0]
