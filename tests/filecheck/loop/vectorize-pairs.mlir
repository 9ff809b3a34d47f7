// RUN: onnx-opt %s --target=x86-64-v3 --pass-pipeline=vectorize | filecheck %s
// A sum of products that fit 16 bits takes one instruction; of two signed factors, one loses its upper half.
loop.kernel @k (in u: u8[8], in s: i8[8], in wide: i32[8], out y: i32[24]) {
  loop.for l < 8 vector {
    loop.store y[l] = wide[l] + i32(u[l]) * i32(s[l])
    loop.store y[l + 8] = wide[l] + (i32(u[l]) - i32(3)) * i32(s[l])
    loop.store y[l + 16] = wide[l] + wide[l] * i32(s[l])
  }
}
// CHECK:     y[0 : 8] = add_pairs(wide[0 : 8], i32x8(u[0 : 8]), i32x8(s[0 : 8]))
// CHECK:     y[8 : 8] = add_pairs({{.*}}65535
// CHECK-NOT: add_pairs
