// RUN: onnx-opt %s --target=cortex-m55 --pass-pipeline=use-dot-products | filecheck %s
// A row that fits in vector registers is loaded once, ahead of the columns.
loop.kernel @short (in x: i8[16], in w: i8[16], out y: i32[8]) {
  loop.for j < 8 parallel {
    loop.local acc : i32[]
    loop.store acc[] = i32(0)
    loop.for k < 16 reduce { loop.store acc[] = acc[] + i32(x[k]) * i32(w[(k + j) mod 16]) }
    loop.store y[j] = acc[]
  }
}
// A longer one is read where it lies.
loop.kernel @long (in x: i8[80], in w: i8[16], out y: i32[8]) {
  loop.for j < 8 parallel {
    loop.local acc : i32[]
    loop.store acc[] = i32(0)
    loop.for k < 80 reduce { loop.store acc[] = acc[] + i32(x[k]) * i32(w[(k + j) mod 16]) }
    loop.store y[j] = acc[]
  }
}
loop.program (i8[16] as "a", i8[80] as "b") -> (i32[8] as "y", i32[8] as "z") {
  loop.weight w : i8[16] [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
  loop.call @short(input_0, w, output_0)
  loop.call @long(input_1, w, output_1)
}
// CHECK:      loop.local held : i8[16]
// CHECK-NEXT: loop.store held[0 : 16] = x[0 : 16]
// CHECK-NEXT: loop.for j < 2
// CHECK:      dot({{.*}}held[0 : 16]
// CHECK:      loop.kernel @long
// CHECK-NOT:  held
// CHECK:      dot({{.*}} x[
