builtin.module attributes {strata.format = 1 : i64, strata.settings = {target = "generic", weights = "external"}, onnx.opsets = {ai.onnx = 21 : i64, my = 1 : i64}, strata.model = {file = "model.onnx", sha256 = "ea513b90fc6620c3475a7629b822b0a64e51a1720ac2024c683c36c5eb88173d", graph = "graph", ir_version = 10 : i64, output_types = {y = "f32", best = "i64", places = "i64"}, subgraphs = {"6/body" = {inputs = [{i64 = []}, {bool = []}, {f32 = ["n", 3 : i64]}], outputs = [{bool = []}, {f32 = ["n", 3 : i64]}]}}}, strata.dimensions = {n = {image = 0 : i64}}, strata.float_nodes = {"0" = "node 0 (Conv)", "1/Leak/0" = "node 1/Leak/0 (LeakyRelu)", "2" = "node 2 (Flatten)", "3" = "node 3 (QuantizeLinear)", "5" = "node 5 (DequantizeLinear)", "6/body/1" = "node 6/body/1 (Mul)", "7" = "node 7 (Softmax)", "9" = "node 9 (Gather)", "10" = "node 10 (Greater)"}} {
  loop.kernel @conv_0 symbols(@n in 1 to 3) (in x0: f32[@n,2,5,5] restrict, in w1: f32[1,2,3,3,4] restrict, out y0: f32[@n,3,3,4] restrict) macs 1944 {
    loop.for i0 < @n parallel {
      loop.for i1 < 3 parallel {
        loop.for i2 < 1 parallel {
          loop.for i3 < 1 parallel {
            loop.local acc : f32[3,4]
            loop.for u < 3 rows {
              loop.for v < 4 lanes {
                loop.store acc[u, v] = 0.0
              }
            }
            loop.for k0 < 2 reduce {
              loop.for k1 < 3 reduce {
                loop.if i1 * 2 + k1 >= 1 and i1 * 2 + k1 < 6 {
                  loop.for k2 < 3 reduce {
                    loop.for u < 3 rows {
                      loop.if u * 2 + k2 >= 1 and u * 2 + k2 < 6 {
                        loop.for v < 4 lanes {
                          loop.store acc[u, v] = acc[u, v] + x0[i0 * 50 + k0 * 25 + i1 * 10 + k1 * 5 + u * 2 + k2 - 6] * w1[k0 * 36 + k1 * 12 + k2 * 4 + v]
                        }
                      }
                    }
                  }
                }
              }
            }
            loop.for u < 3 rows {
              loop.for v < 4 lanes {
                loop.store let e0 = acc[u, v] in y0[i0 * 36 + i1 * 12 + u * 4 + v] = select(e0 < 0.0, 0.25 * e0, e0)
              }
            }
          }
        }
      }
    }
  }
  loop.kernel @quantizelinear_3 symbols(@n in 1 to 3) (in x0: f32[@n,3,3,4] restrict, out y0: u8[@n,9,4] restrict) {
    loop.for i2 < @n * 36 parallel {
      loop.store y0[i2] = u8(min(255.0, max(0.0, round(x0[i2] / 0.5))))
    }
  }
  loop.kernel @matmulinteger_4 symbols(@n in 1 to 3) (in x0: u8[@n,9,4], out y0: f32[@n,3], in panels: i8[1,3,36] restrict, in starts: i32[1,3] restrict, out patch: i8[2,36] restrict scratch) macs 324 {
    loop.for row < @n floordiv 2 {
      loop.for u < 2 {
        loop.for k1 < 36 {
          loop.store patch[u * 36 + k1] = i8(i32(x0[row * 72 + u * 36 + k1]) + i32(-128))
        }
      }
      loop.for panel < 1 {
        loop.local sums : i32[4]
        loop.for u < 2 unroll {
          loop.for v < 2 unroll {
            loop.store sums[u * 2 + v] = starts[v]
          }
        }
        loop.for k < 36 {
          loop.for u < 2 unroll {
            loop.for v < 2 unroll {
              loop.store sums[u * 2 + v] = sums[u * 2 + v] + i32(patch[u * 36 + k]) * i32(panels[v * 36 + k])
            }
          }
        }
        loop.for v < 2 unroll {
          loop.for u < 2 unroll {
            loop.store y0[row * 6 + u * 3 + v] = f32(sums[u * 2 + v]) * 0.5
          }
        }
      }
      loop.for panel < 1 {
        loop.local sums : i32[2]
        loop.for u < 2 unroll {
          loop.store sums[u] = starts[2]
        }
        loop.for k < 36 {
          loop.for u < 2 unroll {
            loop.store sums[u] = sums[u] + i32(patch[u * 36 + k]) * i32(panels[k + 72])
          }
        }
        loop.for u < 2 unroll {
          loop.store y0[row * 6 + u * 3 + 2] = f32(sums[u]) * 0.5
        }
      }
    }
    loop.for row < @n mod 2 {
      loop.for u < 1 {
        loop.for k1 < 36 {
          loop.store patch[k1] = i8(i32(x0[(@n floordiv 2) * 72 + row * 36 + k1]) + i32(-128))
        }
      }
      loop.for panel < 1 {
        loop.local sums : i32[2]
        loop.for v < 2 unroll {
          loop.store sums[v] = starts[v]
        }
        loop.for k < 36 {
          loop.for v < 2 unroll {
            loop.store sums[v] = sums[v] + i32(patch[k]) * i32(panels[v * 36 + k])
          }
        }
        loop.for v < 2 unroll {
          loop.store y0[(@n floordiv 2) * 6 + row * 3 + v] = f32(sums[v]) * 0.5
        }
      }
      loop.for panel < 1 {
        loop.local sums : i32[1]
        loop.store sums[0] = starts[2]
        loop.for k < 36 {
          loop.store sums[0] = sums[0] + i32(patch[k]) * i32(panels[k + 72])
        }
        loop.store y0[(@n floordiv 2) * 6 + row * 3 + 2] = f32(sums[0]) * 0.5
      }
    }
  }
  loop.kernel @kernel (in x0: bool[] restrict, out y0: bool[] restrict) {
    loop.for i0 < 1 parallel {
      loop.store y0[i0] = x0[i0]
    }
  }
  loop.kernel @kernel__2 symbols(@n in 1 to 3) (in x0: f32[@n,3] restrict, out y0: f32[@n,3] restrict) {
    loop.for i0 < @n * 3 parallel {
      loop.store y0[i0] = x0[i0]
    }
  }
  loop.kernel @mul_6_body_1 symbols(@n in 1 to 3) (in x0: f32[@n,3] restrict, out y0: f32[@n,3] restrict reuses(x0)) {
    loop.for i1 < @n * 3 parallel {
      loop.store y0[i1] = x0[i1] * 0.5
    }
  }
  loop.kernel @softmax_7 symbols(@n in 1 to 3) (in x0: f32[@n,3] restrict, out y0: f32[@n] restrict) {
    loop.for i0 < @n parallel {
      loop.local acc : f32[]
      loop.store acc[] = -inf
      loop.for k0 < 3 reduce {
        loop.store acc[] = max(acc[], x0[i0 * 3 + k0])
      }
      loop.store y0[i0] = acc[]
    }
  }
  loop.kernel @softmax_7__2 symbols(@n in 1 to 3) (in x0: f32[@n,3], in x1: f32[@n] restrict, out y0: f32[@n,3] reuses(x0)) {
    loop.for i0 < @n parallel {
      loop.for i1 < 3 parallel {
        loop.store y0[i0 * 3 + i1] = exp(x0[i0 * 3 + i1] - x1[i0])
      }
    }
  }
  loop.kernel @softmax_7__3 symbols(@n in 1 to 3) (in x0: f32[@n,3] restrict, out y0: f32[@n] restrict) {
    loop.for i0 < @n parallel {
      loop.local acc : f32[]
      loop.store acc[] = 0.0
      loop.for k0 < 3 reduce {
        loop.store acc[] = acc[] + x0[i0 * 3 + k0]
      }
      loop.store y0[i0] = acc[]
    }
  }
  loop.kernel @softmax_7__4 symbols(@n in 1 to 3) (in x0: f32[@n,3] restrict, in x1: f32[@n] restrict, out y0: f32[@n,3] restrict reuses(x0)) {
    loop.for i0 < @n parallel {
      loop.for i1 < 3 parallel {
        loop.store y0[i0 * 3 + i1] = x0[i0 * 3 + i1] / x1[i0]
      }
    }
  }
  loop.kernel @topk_8 symbols(@n in 1 to 3) (in x0: f32[@n,3] restrict, out y0: i64[@n,1] restrict, out y1: i32[1] restrict) {
    loop.for i0 < @n {
      loop.for i1 < 1 {
        loop.store y1[i1] = i32(i1)
      }
      loop.for i9 < 2 {
        loop.local s10 : index[]
        loop.store s10[] = index(y1[0])
        loop.if let e0 = x0[i0 * 3 + s10[] if s10[] >= 0 and 2 >= s10[]] in let e1 = x0[i0 * 3 + i9 + 1] in let e2 = e1 == e1 in let e3 = e0 == e0 in e0 < e1 or not(e2) and e3 or i9 < s10[] - 1 and not(e1 < e0 or not(e3) and e2) {
          loop.local s11 : index[]
          loop.store s11[] = 0
          loop.local s12 : bool[]
          loop.store s12[] = true
          loop.while s12[] and 0 >= s11[] + 1 {
            loop.local s13 : index[]
            loop.store s13[] = s11[] * 2 + 1
            loop.if 0 >= s13[] + 1 {
              loop.local s14 : index[]
              loop.store s14[] = index(y1[s13[] if s13[] >= 0 and 0 >= s13[]])
              loop.local s15 : index[]
              loop.store s15[] = index(y1[s13[] + 1 if s13[] + 1 >= 0 and 0 >= s13[] + 1])
              loop.store let e0 = x0[i0 * 3 + s15[] if s15[] >= 0 and 2 >= s15[]] in let e1 = x0[i0 * 3 + s14[] if s14[] >= 0 and 2 >= s14[]] in let e2 = e1 == e1 in let e3 = e0 == e0 in s13[] = select(e0 < e1 or not(e2) and e3 or s15[] >= s14[] + 1 and not(e1 < e0 or not(e3) and e2), 1, 0) + s13[]
            }
            loop.local s16 : index[]
            loop.store s16[] = index(y1[s13[] if s13[] >= 0 and 0 >= s13[]])
            loop.store let e0 = x0[i0 * 3 + s16[] if s16[] >= 0 and 2 >= s16[]] in let e1 = x0[i0 * 3 + i9 + 1] in let e2 = e1 == e1 in let e3 = e0 == e0 in s12[] = e0 < e1 or not(e2) and e3 or i9 < s16[] - 1 and not(e1 < e0 or not(e3) and e2)
            loop.if s12[] {
              loop.if s11[] >= 0 and 0 >= s11[] {
                loop.store y1[s11[]] = y1[s13[] if s13[] >= 0 and 0 >= s13[]]
              }
              loop.store s11[] = s13[]
            }
          }
          loop.if s11[] >= 0 and 0 >= s11[] {
            loop.store y1[s11[]] = i32(i9 + 1)
          }
        }
      }
      loop.for i17 < 1 {
        loop.local s18 : index[]
        loop.store s18[] = index(y1[0])
        loop.local s19 : index[]
        loop.store s19[] = index(y1[-i17])
        loop.local s20 : index[]
        loop.store s20[] = 0
        loop.local s21 : bool[]
        loop.store s21[] = true
        loop.while s21[] and s20[] * 2 + i17 < -1 {
          loop.local s22 : index[]
          loop.store s22[] = s20[] * 2 + 1
          loop.if i17 + s22[] < -1 {
            loop.local s23 : index[]
            loop.store s23[] = index(y1[s22[] if s22[] >= 0 and 0 >= s22[]])
            loop.local s24 : index[]
            loop.store s24[] = index(y1[s22[] + 1 if s22[] + 1 >= 0 and 0 >= s22[] + 1])
            loop.store let e0 = x0[i0 * 3 + s24[] if s24[] >= 0 and 2 >= s24[]] in let e1 = x0[i0 * 3 + s23[] if s23[] >= 0 and 2 >= s23[]] in let e2 = e1 == e1 in let e3 = e0 == e0 in s22[] = s22[] + select(e0 < e1 or not(e2) and e3 or s24[] >= s23[] + 1 and not(e1 < e0 or not(e3) and e2), 1, 0)
          }
          loop.local s25 : index[]
          loop.store s25[] = index(y1[s22[] if s22[] >= 0 and 0 >= s22[]])
          loop.store let e0 = x0[i0 * 3 + s25[] if s25[] >= 0 and 2 >= s25[]] in let e1 = x0[i0 * 3 + s19[] if s19[] >= 0 and 2 >= s19[]] in let e2 = e1 == e1 in let e3 = e0 == e0 in s21[] = e0 < e1 or not(e2) and e3 or s25[] >= s19[] + 1 and not(e1 < e0 or not(e3) and e2)
          loop.if s21[] {
            loop.if s20[] >= 0 and 0 >= s20[] {
              loop.store y1[s20[]] = y1[s22[] if s22[] >= 0 and 0 >= s22[]]
            }
            loop.store s20[] = s22[]
          }
        }
        loop.if s20[] >= 0 and 0 >= s20[] {
          loop.store y1[s20[]] = i32(s19[])
        }
        loop.store y1[-i17] = i32(s18[])
      }
      loop.for i26 < 1 {
        loop.store y0[i0 + i26] = i64(index(y1[i26]))
      }
    }
  }
  loop.kernel @gather_9 (in x0: i64[2] restrict, out y0: bool[] restrict) {
    loop.local acc : bool[]
    loop.store acc[] = true
    loop.for k0 < 2 reduce {
      loop.store let e0 = index(x0[k0]) in acc[] = acc[] and e0 + 36 >= 0 and e0 < 36
    }
    loop.store y0[0] = acc[]
  }
  loop.kernel @gather_9__2 symbols(@n in 1 to 3) (in x0: i64[2] restrict, in x1: f32[@n,3,3,4] restrict, out y0: bool[@n,2] restrict) {
    loop.for i0 < @n parallel {
      loop.for i1 < 2 parallel {
        loop.store let e0 = index(x0[i1]) in let e1 = select(e0 < 0, e0 + 36, e0) in let e2 = e1 >= 0 and e1 < 36 in y0[i0 * 2 + i1] = not((0.0 < select(e2, x1[i0 * 36 + (e1 mod 9) * 4 + e1 floordiv 9 if e2], 0.0)) == false)
      }
    }
  }
  loop.kernel @nonzero_11 symbols(@n in 1 to 3) (in x0: bool[@n,2] restrict, out y0: i32[] restrict) {
    loop.local acc : i32[]
    loop.store acc[] = i32(0)
    loop.for k1 < @n * 2 reduce {
      loop.store acc[] = acc[] + i32(x0[k1])
    }
    loop.store y0[0] = acc[]
  }
  loop.kernel @nonzero_11__2 symbols(@n in 1 to 3, @"places.0" in 0 to 6) (in x0: bool[@n,2] restrict, out y0: i64[2,@"places.0"] restrict) {
    loop.local s0 : index[]
    loop.store s0[] = 0
    loop.for i1 < @n {
      loop.for i2 < 2 {
        loop.if x0[i1 * 2 + i2] {
          loop.if s0[] >= 0 and @"places.0" >= s0[] + 1 {
            loop.store y0[s0[]] = i64(i1)
          }
          loop.if s0[] >= 0 and @"places.0" >= s0[] + 1 {
            loop.store y0[@"places.0" + s0[]] = i64(i2)
          }
          loop.store s0[] = s0[] + 1
        }
      }
    }
  }
  loop.program symbols(@n in 1 to 3, @"places.0" in 0 to 6, @"t.0" in 0 to 1073741823, @"t.1" in 0 to 1073741824) (f32[@n,2,5,5] as "image", i64[2] as "picks", i64[] as "trips") -> (f32[@n,3] as "y", i64[@n,1] as "best", i64[2,@"places.0"] as "places") {
    loop.weight w0 : f32[1,2,3,3,4] stored "e7cda51c1f1261fe401fd4ef"
    loop.weight matmulinteger_4_panels : i8[1,3,36] stored "cb84b4081e741cb3579459d8"
    loop.weight matmulinteger_4_starts : i32[1,3] [-384, -256, -128]
    loop.weight w2 : bool[] [true]
    loop.buffer t0 : f32[@n,3,3,4] at 0
    loop.call @conv_0(input_0, w0, t0) as "a" from 0 Conv "", "1/Leak/0" LeakyRelu ""
    loop.buffer t1 : u8[@n,9,4] at 464
    loop.call @quantizelinear_3(t0, t1) as "q" from 2 Flatten "", 3 QuantizeLinear ""
    loop.buffer t2 : f32[@n,3] at 432
    loop.buffer matmulinteger_4_patch : i8[2,36] at 576
    loop.call @matmulinteger_4(t1, t2, matmulinteger_4_panels, matmulinteger_4_starts, matmulinteger_4_patch) as "d" from 4 MatMulInteger "", 5 DequantizeLinear ""
    loop.buffer t3 : bool[] at 576
    loop.call @kernel(w2, t3)
    loop.buffer t4 : f32[@n,3] at 480
    loop.call @kernel__2(t2, t4)
    loop.bind @"t.1" = 0
    loop.while max(index(input_2[0]), 0) >= @"t.1" + 1 {
      loop.bind @"t.0" = @"t.1"
      loop.buffer t5 : f32[@n,3] at 528
      loop.call @mul_6_body_1(t4, t5) as "w" from "6/body/1" Mul ""
      loop.call @kernel(w2, t3)
      loop.call @kernel__2(t5, t4)
      loop.bind @"t.1" = @"t.0" + 1
    }
    loop.check @"t.1" >= max(index(input_2[0]), 0) and 1073741823 >= @"t.1" else BOUND "the loop runs more than 1073741824 times" from 6 Loop ""
    loop.buffer t6 : f32[@n] at 528
    loop.call @softmax_7(t4, t6) from 7 Softmax ""
    loop.buffer t7 : f32[@n,3] at 480
    loop.call @softmax_7__2(t4, t6, t7) from 7 Softmax ""
    loop.buffer t8 : f32[@n] at 528
    loop.call @softmax_7__3(t7, t8) from 7 Softmax ""
    loop.call @softmax_7__4(t7, t8, output_0) as "y" from 7 Softmax ""
    loop.buffer t9 : i32[1] at 480
    loop.call @topk_8(t2, output_1, t9) as "best", "" from 8 TopK ""
    loop.buffer t10 : bool[] at 432
    loop.call @gather_9(input_1, t10) from 9 Gather ""
    loop.check t10[0] else INDEX "an index is outside [-36, 36)" from 9 Gather ""
    loop.buffer t11 : bool[@n,2] at 432
    loop.call @gather_9__2(input_1, t0, t11) from 2 Flatten "", 9 Gather "", 10 Greater "", 11 NonZero ""
    loop.buffer t12 : i32[] at 0
    loop.call @nonzero_11(t11, t12) from 11 NonZero ""
    loop.bind @"places.0" = min(@n * 2, max(index(t12[0]), 0))
    loop.call @nonzero_11__2(t11, output_2) as "places" from 11 NonZero ""
  }
}
