// RUN: onnx-opt %s --threads=2 --pass-pipeline=use-threads{cycles=10000} | filecheck %s
// A large kernel's steps are shared out, with a scratch buffer for each thread. Small ones stay with the first thread,
// which needs no barrier between them.
loop.kernel @large (in x: f32[100000], out y: f32[100000], out s: f32[1] scratch) {
  loop.for i < 100000 parallel {
    loop.store s[0] = x[i]
    loop.store y[i] = s[0]
  }
}
loop.kernel @small (in x: f32[4], out y: f32[4]) {
  loop.for i < 4 parallel { loop.store y[i] = x[i] }
}
loop.program (f32[100000] as "x") -> (f32[4] as "y", f32[4] as "z") {
  loop.buffer t : f32[100000]
  loop.buffer s : f32[1]
  loop.call @large(input_0, t, s)
  loop.call @small(t, output_0)
  loop.call @small(t, output_1)
}
// CHECK:      loop.for thread < 2 threads
// CHECK-NEXT:   loop.for i < 50000 parallel
// CHECK-NEXT:     s[thread * 64] = x[thread * 50000 + i]
// CHECK:      loop.for thread < 1 threads
// CHECK-NEXT:   loop.for i < 4 parallel
// CHECK:      loop.buffer s : f32[2,64]
// CHECK-NEXT: loop.call @large
// CHECK-NEXT: loop.barrier
// CHECK-NEXT: loop.call @small
// CHECK-NEXT: loop.call @small
