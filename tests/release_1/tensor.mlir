builtin.module attributes {strata.format = 1 : i64, strata.settings = {target = "generic"}, onnx.opsets = {ai.onnx = 21 : i64, my = 1 : i64}, strata.model = {file = "model.onnx", sha256 = "ea513b90fc6620c3475a7629b822b0a64e51a1720ac2024c683c36c5eb88173d", graph = "graph", ir_version = 10 : i64, output_types = {y = "f32", best = "i64", places = "i64"}, subgraphs = {"6/body" = {inputs = [{i64 = []}, {bool = []}, {f32 = ["n", 3 : i64]}], outputs = [{bool = []}, {f32 = ["n", 3 : i64]}]}}}, strata.dimensions = {n = {image = 0 : i64}}, strata.float_nodes = {"0" = "node 0 (Conv)", "1/Leak/0" = "node 1/Leak/0 (LeakyRelu)", "2" = "node 2 (Flatten)", "3" = "node 3 (QuantizeLinear)", "5" = "node 5 (DequantizeLinear)", "6/body/1" = "node 6/body/1 (Mul)", "7" = "node 7 (Softmax)", "9" = "node 9 (Gather)", "10" = "node 10 (Greater)"}} {
  strata.graph symbols(@n in 1 to 3, @"places.0" in 0 to 6, @"t.0" in 0 to 1073741823, @"t.1" in 0 to 1073741824) (%image: f32[@n,2,5,5] as "image", %picks: i64[2] as "picks", %trips: i64[] as "trips") -> ("y", "best", "places") {
    %0 = strata.constant f32[1,2,3,3,4] stored "e7cda51c1f1261fe401fd4ef"
    %a = tensor.compute (i0 < @n, i1 < 3, i2 < 3, i3 < 4) reduce(k0 < 2, k1 < 3, k2 < 3) -> (f32[@n,3,3,4]) as "a" from 0 Conv "", "1/Leak/0" LeakyRelu "" {
      let e0 = i1 * 2 + k1 >= 1 and i1 * 2 + k1 < 6 and i2 * 2 + k2 >= 1 and i2 * 2 + k2 < 6
      let e1 = sum(k0, k1, k2: select(e0, %image[i0, k0, i1 * 2 + k1 - 1, i2 * 2 + k2 - 1 if e0] * %0[0, k0, k1, k2, i3], 0.0))
      yield [i0, i1, i2, i3] = select(e1 < 0.0, 0.25 * e1, e1)
    }
    %q = tensor.compute (i0 < @n, i1 < 9, i2 < 4) -> (u8[@n,9,4]) as "q" from 2 Flatten "", 3 QuantizeLinear "" {
      yield [i0, i1, i2] = u8(min(255.0, max(0.0, round(%a[i0, i1 floordiv 3, i1 mod 3, i2] / 0.5))))
    }
    %1 = strata.constant i8[1,9,4,3] stored "a2cf0bd837b17f9a8f7aaec2"
    %d = tensor.compute (i0 < @n, i1 < 3) reduce(k0 < 9, k1 < 4) -> (f32[@n,3]) as "d" from 4 MatMulInteger "", 5 DequantizeLinear "" {
      yield [i0, i1] = f32(sum(k0, k1: i32(%q[i0, k0, k1]) * i32(%1[0, k0, k1, i1]))) * 0.5
    }
    %2 = tensor.compute () -> (bool[]) from 6 Loop "" {
      yield [] = true
    }
    %3, %t = tensor.loop @"t.0" < max(index(%trips[]), 0) counts @"t.1" (%4: bool[], %5: f32[@n,3]) = (%2, %d) as "", "t" from 6 Loop "" {
      %w = tensor.compute (i0 < @n, i1 < 3) -> (f32[@n,3]) as "w" from "6/body/1" Mul "" {
        yield [i0, i1] = %5[i0, i1] * 0.5
      }
      %6 = tensor.compute () -> (bool[]) from 6 Loop "" {
        yield [] = true
      }
      strata.return %6, %w
    }
    tensor.check @"t.1" >= max(index(%trips[]), 0) and 1073741823 >= @"t.1" else BOUND "the loop runs more than 1073741824 times" from 6 Loop ""
    %7 = tensor.compute (i0 < @n) reduce(k0 < 3) -> (f32[@n]) from 7 Softmax "" {
      yield [i0] = greatest(k0: %t[i0, k0])
    }
    %8 = tensor.compute (i0 < @n, i1 < 3) -> (f32[@n,3]) from 7 Softmax "" {
      yield [i0, i1] = exp(%t[i0, i1] - %7[i0])
    }
    %9 = tensor.compute (i0 < @n) reduce(k0 < 3) -> (f32[@n]) from 7 Softmax "" {
      yield [i0] = sum(k0: %8[i0, k0])
    }
    %y = tensor.compute (i0 < @n, i1 < 3) -> (f32[@n,3]) as "y" from 7 Softmax "" {
      yield [i0, i1] = %8[i0, i1] / %9[i0]
    }
    %best, %10 = tensor.routine (%d) -> (i64[@n,1], i32[1]) as "best", "" from 8 TopK "" {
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
    %11 = tensor.compute () reduce(k0 < 2) -> (bool[]) from 9 Gather "" {
      let e0 = index(%picks[k0])
      yield [] = all(k0: e0 + 36 >= 0 and e0 < 36)
    }
    tensor.check %11[] else INDEX "an index is outside [-36, 36)" from 9 Gather ""
    %12 = tensor.compute (i0 < @n, i1 < 2) -> (bool[@n,2]) from 2 Flatten "", 9 Gather "", 10 Greater "", 11 NonZero "" {
      let e0 = index(%picks[i1])
      let e1 = select(e0 < 0, e0 + 36, e0)
      let e2 = e1 >= 0 and e1 < 36
      yield [i0, i1] = not((0.0 < select(e2, %a[i0, e1 floordiv 3 mod 3, e1 mod 3, e1 floordiv 9 if e2], 0.0)) == false)
    }
    %13 = tensor.compute () reduce(k0 < @n, k1 < 2) -> (i32[]) from 11 NonZero "" {
      yield [] = sum(k0, k1: i32(%12[k0, k1]))
    }
    tensor.extent @"places.0" = min(max(index(%13[]), 0), @n * 2) from 11 NonZero ""
    %places = tensor.routine (%12) -> (i64[2,@"places.0"]) as "places" from 11 NonZero "" {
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
    strata.return %y, %best, %places
  }
}
