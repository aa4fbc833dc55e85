// A few packed rows times rows that are decoded in registers. Vectors run along K. Part of
// kernels.cpp.

// Several decoded rows share each load of the packed ones, and give the sums separate chains.
constexpr int decoded_together(int packed_rows, int vectors_each) {
  if (kRegisters == 16) return packed_rows == 1 ? 4 : 2;
  return std::min(4, (kRegisters - 5) / (packed_rows + vectors_each));
}

// `Step` decodes Step::kBlocks blocks of a row, and multiplies them by those of a packed row, which
// it has arranged in Step::kWords words.
template <class Step, int kPacked>
HWY_NOINLINE void stream_rows(const Stream& s) {
  using Format = Step::Format;
  constexpr int kRows = decoded_together(kPacked, sizeof(typename Step::Decoded) / sizeof(Vector));
  constexpr int64_t kBytes = Step::kBlocks * Format::kBytes;
  const Step step;
  const PackJob& job = s.decoded;
  const int64_t blocks = job.depth / kBlock;
  const int64_t steps = blocks / Step::kBlocks;
  const int64_t left = blocks % Step::kBlocks;
  for (int64_t at = 0; at < ceil_div(blocks, Step::kBlocks); ++at) {
    for (int64_t row = 0; row < kPacked; ++row) {
      Step::arrange(s.packed + std::min<int64_t>(row, s.rows - 1) * s.pitch, at * Step::kBlocks,
                    blocks, s.room + (at * kPacked + row) * Step::kWords);
    }
  }

  // Memory is fastest for one stream a thread, so that is how the next rows are asked for.
  const int64_t ahead =
      std::max<int64_t>(first_byte(kRows * job.operand.data.down.stride, Format::kInfo.bits), 0) +
      2048;
  for (int64_t first = 0; first < job.rows; first += kRows) {
    std::array<CodeRow, kRows> rows;
    RegisterTile<kRows, kPacked> sums;
    BLOCKSCALE_UNROLL for (int row = 0; row < kRows; ++row) {
      rows[row] = code_row<Format>(job, std::min<int64_t>(first + row, job.rows - 1));
      BLOCKSCALE_UNROLL for (Vector& sum : sums[row]) sum = hn::Zero(Tag());
    }
    const Word* packed = s.room;
    const auto add = [&](const auto& decode_row) BLOCKSCALE_INLINED {
      // With few registers, the rows take turns.
      constexpr int kHeld = kRegisters == 16 || kLanes == 4 ? 1 : kRows;
      BLOCKSCALE_UNROLL for (int row = 0; row < kRows; row += kHeld) {
        std::array<typename Step::Decoded, kHeld> decoded;
        BLOCKSCALE_UNROLL for (int at = 0; at < kHeld; ++at) decoded[at] = decode_row(row + at);
        for_each_register<kPacked, kHeld>([&](int other, int at) {
          Vector& sum = sums[row + at][other];
          sum = Step::add(decoded[at], packed + other * Step::kWords, sum);
        });
      }
    };
    for (int64_t at = 0; at < steps; ++at, packed += kPacked * Step::kWords) {
      BLOCKSCALE_UNROLL for (int64_t line = 0; line < kRows * kBytes; line += 64)
          prefetch(rows[0].codes, ahead + at * kRows * kBytes + line);
      prefetch(rows[0].scales, ahead / 8 + at * kRows * Step::kBlocks * Format::kScales);
      add([&](int row) BLOCKSCALE_INLINED {
        return step.decode(rows[row].codes + at * kBytes,
                           rows[row].scales + at * Step::kBlocks * Format::kScales);
      });
    }
    if (left > 0) {
      add([&](int row) BLOCKSCALE_INLINED {
        std::array<uint8_t, kBytes> codes{};
        std::array<uint8_t, Step::kBlocks * Format::kScales> scales{};
        for (int64_t at = 0; at < Step::kBlocks - 1 && at < left; ++at) {
          std::memcpy(&codes[at * Format::kBytes],
                      rows[row].codes + (blocks - left + at) * Format::kBytes, Format::kBytes);
          scales[at] = rows[row].scales[blocks - left + at];
        }
        return step.decode(codes.data(), scales.data());
      });
    }
    std::array<std::array<float, kPacked>, kRows> totals;
    for_each_register<kRows, kPacked>([&](int row, int at) {
      totals[row][at] = hn::GetLane(hn::SumOfLanes(Tag(), sums[row][at]));
    });
    for (int64_t row = 0; row < std::min<int64_t>(kRows, job.rows - first); ++row) {
      for (int64_t at = 0; at < s.rows; ++at) {
        float& sum = s.sums[(first + row) * s.decoded_step + at * s.packed_step];
        sum = s.accumulates ? sum + totals[row][at] : totals[row][at];
      }
    }
  }
}

constexpr int kStreamRows = kRegisters == 32 && kLanes > 4 ? kMostStreamRows : 4;

template <class Step>
void stream(const Stream& s) {
  // Past four, the count goes in steps of two, and the last row is repeated.
  with_count<kStreamRows / 2 + 2>(s.rows <= 4 ? s.rows : (s.rows + 5) / 2, [&]<int kIndex>() {
    stream_rows<Step, kIndex <= 4 ? kIndex : 2 * kIndex - 4>(s);
  });
}

template <class SomeFormat, class MultiplyAdd>
struct FloatStep {
  using Format = SomeFormat;
  static constexpr int64_t kBlocks = 1;
  static constexpr int64_t kWords = words_for(MultiplyAdd::kPacking, kBlock);
  using Decoded = std::array<Vector, kWords / kLanes>;

  static HWY_INLINE void arrange(const Word* row, int64_t block, int64_t /*end*/, Word* to) {
    Decoder<Format>::template arrange<MultiplyAdd::kPacking>(row + block * kWords, to);
  }

  HWY_INLINE Decoded decode(const uint8_t* codes, const uint8_t* scales) const {
    if constexpr (MultiplyAdd::kPacking == Packing::kFloats) {
      return decoder.floats(codes, scales);
    } else {
      return {hn::BitCast(Tag(), hn::Vec<WordTag>{decoder.pairs(codes, scales)})};
    }
  }

  static HWY_INLINE Vector add(const Decoded& values, const Word* packed, Vector sum) {
    BLOCKSCALE_UNROLL for (size_t at = 0; at < values.size(); ++at) {
      const Vector other = load_words(packed + at * kLanes);
      // With 16 registers, the compiler must be free to leave it in memory.
      sum = kRegisters == 16 ? hn::MulAdd(values[at], other, sum)
                             : MultiplyAdd::apply(values[at], other, sum);
    }
    return sum;
  }

  Decoder<Format> decoder;
};

template <class MultiplyAdd>
void stream_floats(const Stream& s) {
  visit_format(s.decoded.operand,
               [&]<class Format>(Format) { stream<FloatStep<Format, MultiplyAdd>>(s); });
}
