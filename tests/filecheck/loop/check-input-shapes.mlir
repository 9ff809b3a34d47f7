// RUN: onnx-opt %s --pass-pipeline=check-input-shapes | onnx-opt --pass-pipeline=check-input-shapes | filecheck %s
// The first axis with a symbol sets it, and the others are compared. A second run adds nothing.
loop.program symbols(@n in 1 to 4) (f32[@n,3] as "a", f32[@n] as "b") -> () {
}
// CHECK:      loop.program
// CHECK-NEXT: loop.input_dim input_0[0] sets @n
// CHECK-NEXT: loop.input_dim input_0[1] is 3
// CHECK-NEXT: loop.input_dim input_1[0] is @n
// CHECK-NEXT: }
