// RUN: onnx-opt %s --target=x86-64-v3-vnni --pass-pipeline=use-dot-products | filecheck %s
// A padded window is read from one copy of the input, whose borders hold the zero point. Whole runs need no copy.
loop.kernel @padded (in x: u8[6], in w: i8[3,2], out y: i32[6,2]) {
  loop.for i < 6 parallel { loop.for j < 2 parallel {
    loop.local acc : i32[]
    loop.store acc[] = i32(0)
    loop.for k < 3 reduce {
      loop.if i + k >= 1 and i + k < 7 { loop.store acc[] = acc[] + (i32(x[i + k - 1]) - i32(5)) * i32(w[k * 2 + j]) }
    }
    loop.store y[i * 2 + j] = acc[]
  } }
}
loop.kernel @whole (in x: u8[6], in w: i8[4,2], out y: i32[3,2]) {
  loop.for i < 3 parallel { loop.for j < 2 parallel {
    loop.local acc : i32[]
    loop.store acc[] = i32(0)
    loop.for k < 4 reduce { loop.store acc[] = acc[] + i32(x[i + k]) * i32(w[k * 2 + j]) }
    loop.store y[i * 2 + j] = acc[]
  } }
}
loop.program (u8[6] as "x") -> (i32[6,2] as "y", i32[3,2] as "z") {
  loop.weight v : i8[3,2] [1, 10, 2, 20, 3, 30]
  loop.weight w : i8[4,2] [1, 10, 2, 20, 3, 30, 4, 40]
  loop.call @padded(input_0, v, output_0)
  loop.call @whole(input_0, w, output_1)
}
// CHECK: loop.kernel @padded
// CHECK: staged[0] = u8(5)
// CHECK: staged[7] = u8(5)
// CHECK: staged[1 : 6] = x[0 : 6]
// CHECK: loop.for i < 1 parallel
// CHECK: dot(sums[u], staged[u : 4],
// CHECK: loop.kernel @whole
// CHECK: dot(sums[u], x[u : 4],
