// RUN: onnx-opt %s --split-input-file --pass-pipeline=append-in-place | filecheck %s
// What is appended to a state is written straight into it, after a check that it fits, and readers read it there.
strata.graph symbols(@n in 0 to 8) (%x: f32[2], %s: f32[8], %count: i64[]) -> ("y", "s", "count") states 2 {
  tensor.extent @n = min(max(index(%count[]), 0), 8)
  %past = tensor.compute (i < @n) -> f32[@n] { yield [i] = %s[i] }
  %old = tensor.compute (i < @n) -> f32[@n + 2] { yield [i] = %past[i] }
  %all = tensor.compute (i < 2) -> f32[@n + 2] { yield %old[i + @n] = %x[i] }
  %next = tensor.compute (i < @n + 2) -> f32[8] { yield %s[i] = %all[i] }
  strata.return %all, %next, %count
}
// CHECK:      tensor.extent
// CHECK-NEXT: tensor.check {{.*}} else BOUND
// CHECK-NEXT: %[[GROWN:.+]] = tensor.compute (i0 < 2) -> (f32[8])
// CHECK-NEXT:   yield %s[{{.*}}] = %x[i0]
// CHECK:      %[[VIEW:.+]] = tensor.compute
// CHECK-NEXT:   yield [i0] = %[[GROWN]][i0]
// CHECK:      strata.return %[[VIEW]], %[[GROWN]], %count

// -----

// Here the old elements move, so the copy stays.
strata.graph symbols(@n in 0 to 8) (%x: f32[2], %s: f32[8], %count: i64[]) -> ("y", "s", "count") states 2 {
  tensor.extent @n = min(max(index(%count[]), 0), 8)
  %past = tensor.compute (i < @n) -> f32[@n] { yield [i] = %s[i] }
  %old = tensor.compute (i < @n) -> f32[@n + 2] { yield [i + 2] = %past[i] }
  %all = tensor.compute (i < 2) -> f32[@n + 2] { yield %old[i] = %x[i] }
  %next = tensor.compute (i < @n + 2) -> f32[8] { yield %s[i] = %all[i] }
  strata.return %all, %next, %count
}
// CHECK: yield %old[i0] = %x[i0]
// CHECK: yield %s[i0] = %all[i0]
