// RUN: onnx-opt %s --weights=external --pass-pipeline=place-weights | onnx-opt | filecheck %s
// RUN: onnx-opt %s --pass-pipeline=place-weights | filecheck %s --check-prefix=AUTO
// In a file, weights follow its head at aligned offsets. Small ones are inline, and have none. An unused one goes.
loop.kernel @add (in p: f32[1], in q: f32[1], out y: f32[1]) { loop.store y[0] = p[0] + q[0] }
loop.program () -> (f32[1] as "y") {
  loop.weight a : f32[1] [1.0]
  loop.weight unused : f32[1] [2.0]
  loop.weight b : f32[1] [3.0]
  loop.call @add(a, b, output_0)
}
// CHECK:      strata.weights = {mode = "external"}
// CHECK:      loop.weight a : f32[1] [1.0] at 64
// CHECK-NEXT: loop.weight b : f32[1] [3.0] at 80
// AUTO:       strata.weights = {mode = "inline"}
// AUTO:       loop.weight a : f32[1] [1.0]{{$}}
