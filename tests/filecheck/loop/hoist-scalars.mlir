// RUN: onnx-opt %s --target=x86-64-v3 --pass-pipeline=hoist-scalars | filecheck %s
// A value made of single elements is worked out before the loop. One that depends on the counter stays.
loop.kernel @k (in s: f32[], in x: f32[4], out y: f32[32]) {
  loop.for i < 4 parallel { loop.store y[i * 8 : 8] = f32x8(s[0] / 255.0) + f32x8(x[i] / s[0]) }
}
// CHECK:      loop.store fixed0[] = s[0] / 255.0
// CHECK-NEXT: loop.for i < 4
// CHECK-NEXT:   = f32x8(fixed0[]) + f32x8(x[i] / s[0])
