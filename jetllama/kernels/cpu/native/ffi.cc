// The kernels as XLA FFI handlers. backend.py is their one caller and fixes the shapes.
#include <sys/mman.h>

#include "attention.h"
#include "delta_rule.h"
#include "grouped_matmul.h"
#include "low_rank.h"
#include "matmul.h"
#include "rowwise.h"
#include "sampling.h"
#include "xla/ffi/api/ffi.h"

namespace jetllama {
namespace {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using U32 = ffi::Buffer<ffi::U32>;
using Any = ffi::AnyBuffer;

// An optional argument is left out by giving an empty array.
template <class Buffer>
auto data_or_null(const Buffer& buffer) { return buffer.element_count() ? buffer.typed_data() : nullptr; }

// An exception that reached XLA's C interface would end the process.
template <class Kernel>
ffi::Error guarded(const Kernel& kernel) {
  try {
    kernel();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "a CPU kernel ran out of memory");
  }
  return ffi::Error::Success();
}

ffi::Error MatmulImpl(F32 x, U32 words, F32 bias, ffi::Result<F32> out, int64_t format, int64_t terms,
                      int64_t activation, bool gated) {
  return guarded([&] {
    matmul({x.typed_data(), words.typed_data(), out->typed_data(), x.dimensions()[0],
            x.dimensions()[1] / (gated ? 2 : 1), out->dimensions()[1], Format(format), terms,
            Activation(activation), gated, data_or_null(bias)});
  });
}

ffi::Error GroupedMatmulImpl(F32 x, U32 words, S32 experts, ffi::Result<F32> out, int64_t format,
                             int64_t terms) {
  return guarded([&] {
    const int64_t channels = out->dimensions()[1];
    grouped_matmul({x.typed_data(), words.typed_data(), out->typed_data(), x.dimensions()[0],
                    x.dimensions()[1], channels, Format(format), terms},
                   experts.typed_data(), words.dimensions()[0] / ceil_div(channels, kPanel));
  });
}

// The result aliases the first argument, so only the result is used.
ffi::Error LowRankImpl(F32, F32 x, Any a, Any b, S32 lora_slots, ffi::Result<F32> y,
                       ffi::Span<const int64_t> widths) {
  auto run = [&](auto element) {
    using T = decltype(element);
    return guarded([&] {
      add_low_rank<T>({x.typed_data(), y->typed_data(), static_cast<const T*>(a.untyped_data()),
                       static_cast<const T*>(b.untyped_data()), lora_slots.typed_data(),
                       widths.begin(), x.dimensions()[0], x.dimensions()[1], y->dimensions()[1],
                       a.dimensions()[0], a.dimensions()[1], a.dimensions()[2]});
    });
  };
  switch (a.element_type()) {
    case ffi::F32: return run(float{});
    case ffi::BF16: return run(BFloat16Bits{});
    case ffi::F16: return run(Float16Bits{});
    default: return ffi::Error::InvalidArgument("unknown adapter type");
  }
}

ffi::Error RmsNormImpl(F32 x, F32 gain, ffi::Result<F32> out, float epsilon) {
  return guarded([&] {
    rms_norm(x.typed_data(), gain.typed_data(), out->typed_data(), x.dimensions()[0],
             x.dimensions()[1], epsilon);
  });
}

ffi::Error LayerNormImpl(F32 x, F32 residual, F32 gain, F32 bias, ffi::Result<F32> out, float epsilon) {
  return guarded([&] {
    layer_norm(x.typed_data(), data_or_null(residual), gain.typed_data(), data_or_null(bias),
               out->typed_data(), x.dimensions()[0], x.dimensions()[1], epsilon);
  });
}

ffi::Error RowSumsImpl(F32 x, ffi::Result<F32> out) {
  return guarded([&] { row_sums(x.typed_data(), out->typed_data(), x.dimensions()[0], x.dimensions()[1]); });
}

ffi::Error SwigluImpl(F32 x, ffi::Result<F32> out) {
  return guarded([&] {
    swiglu(x.typed_data(), out->typed_data(), out->dimensions()[0], out->dimensions()[1]);
  });
}

// The results for `last` and `counts` alias their arguments, so only the results are used.
ffi::Error SampleImpl(F32 logits, S32 rows, U32 masks, F32 bias, S32, S32, ffi::Result<S32> out,
                      ffi::Result<S32> last, ffi::Result<S32> counts, int64_t vocab) {
  if (rows.dimensions()[1] * 4 != sizeof(SampleRow) || out->dimensions()[1] * 4 != sizeof(SampleOutput)) {
    return ffi::Error::InvalidArgument("the kernels are out of date; reinstall jetllama");
  }
  return guarded([&] {
    sample({logits.typed_data(), static_cast<const SampleRow*>(rows.untyped_data()),
            masks.typed_data(), bias.typed_data(), counts->typed_data(), last->typed_data(),
            static_cast<SampleOutput*>(out->untyped_data()), logits.dimensions()[0],
            last->dimensions()[0], logits.dimensions()[1], vocab});
  });
}

// The KV cache goes on huge pages, where it is quicker both to fault in and to read at random.
// On Linux it takes no memory until it is written: a discarded page reads as zeros.
ffi::Error ZerosImpl(ffi::Result<Any> out) {
  constexpr size_t kHugePage = 2 << 20;
  char* data = static_cast<char*>(out->untyped_data());
  const size_t size = out->size_bytes();
#ifdef __linux__
  const size_t skip = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  const size_t whole = size > skip ? (size - skip) / kHugePage * kHugePage : 0;
  if (whole && madvise(data + skip, whole, MADV_DONTNEED) == 0) {
    madvise(data + skip, whole, MADV_HUGEPAGE);
    std::memset(data, 0, skip);
    std::memset(data + skip + whole, 0, size - skip - whole);
    return ffi::Error::Success();
  }
#endif
  std::memset(data, 0, size);
  return ffi::Error::Success();
}

// The pages' result aliases their argument, so only the result is used.
ffi::Error AttendImpl(F32 qkv, F32 rotation, F32 sinks, S32 ahead, S32 starts, S32 lengths, S32 table, Any,
                      ffi::Result<F32> out, ffi::Result<Any> values, int64_t window, float softcap,
                      int64_t chunk, bool writes) {
  const Attention a{qkv.typed_data(), rotation.typed_data(), starts.typed_data(),
                    lengths.typed_data(), table.typed_data(), values->untyped_data(),
                    out->typed_data(), qkv.dimensions()[0], table.dimensions()[0],
                    table.dimensions()[1], values->dimensions()[0], out->dimensions()[1],
                    values->dimensions()[1], qkv.dimensions()[2], window, softcap, chunk,
                    data_or_null(sinks), writes, data_or_null(ahead)};
  if (!a.in_bounds()) return ffi::Error::InvalidArgument("the batch points outside the KV cache");
  switch (values->element_type()) {  // The types are those of PAGE_BITS in kernels/batch.py.
    case ffi::F32: return guarded([&] { attention<float>(a); });
    case ffi::U16: return guarded([&] { attention<BFloat16Bits>(a); });
    case ffi::S16: return guarded([&] { attention<Float16Bits>(a); });
    case ffi::S8: return guarded([&] { attention<int8_t>(a); });
    default: return ffi::Error::InvalidArgument("unknown page type");
  }
}

// The states' result aliases their argument, so only the result is used.
ffi::Error DeltaRuleImpl(F32 x, F32 gates, F32 convolution, F32 log_rates, F32 step_biases, S32 starts,
                         S32 lengths, S32 table, F32, ffi::Result<F32> out, ffi::Result<F32> states,
                         int64_t key_dim, int64_t page_size) {
  const auto shape = states->dimensions();
  const DeltaRule d{x.typed_data(), gates.typed_data(), convolution.typed_data(), log_rates.typed_data(),
                    step_biases.typed_data(), starts.typed_data(), lengths.typed_data(), table.typed_data(),
                    states->typed_data(), out->typed_data(), x.dimensions()[0], table.dimensions()[0],
                    table.dimensions()[1], page_size, shape[0], shape[2], shape[1], log_rates.dimensions()[0],
                    key_dim, shape[3], convolution.dimensions()[0]};
  if (!d.in_bounds()) return ffi::Error::InvalidArgument("the batch points outside the states");
  return guarded([&] { delta_rule(d); });
}

}  // namespace
}  // namespace jetllama

using namespace jetllama;

#pragma GCC visibility push(default)

extern "C" void jetllama_set_threads(int threads) { ThreadPool::requested_threads = threads; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(jetllama_matmul, MatmulImpl,
                              ffi::Ffi::Bind().Arg<F32>().Arg<U32>().Arg<F32>().Ret<F32>()
                                  .Attr<int64_t>("format").Attr<int64_t>("terms")
                                  .Attr<int64_t>("activation").Attr<bool>("gated"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jetllama_grouped_matmul, GroupedMatmulImpl,
                              ffi::Ffi::Bind().Arg<F32>().Arg<U32>().Arg<S32>().Ret<F32>()
                                  .Attr<int64_t>("format").Attr<int64_t>("terms"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jetllama_low_rank, LowRankImpl,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<Any>().Arg<Any>()
                                  .Arg<S32>().Ret<F32>().Attr<ffi::Span<const int64_t>>("widths"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jetllama_rms_norm, RmsNormImpl,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Ret<F32>()
                                  .Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jetllama_layer_norm, LayerNormImpl,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>()
                                  .Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jetllama_row_sums, RowSumsImpl,
                              ffi::Ffi::Bind().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jetllama_swiglu, SwigluImpl, ffi::Ffi::Bind().Arg<F32>().Ret<F32>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jetllama_sample, SampleImpl,
                              ffi::Ffi::Bind().Arg<F32>().Arg<S32>().Arg<U32>().Arg<F32>().Arg<S32>()
                                  .Arg<S32>().Ret<S32>().Ret<S32>().Ret<S32>().Attr<int64_t>("vocab"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jetllama_zeros, ZerosImpl, ffi::Ffi::Bind().Ret<Any>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jetllama_attend, AttendImpl,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Arg<S32>().Arg<S32>()
                                  .Arg<S32>().Arg<S32>().Arg<Any>().Ret<F32>().Ret<Any>()
                                  .Attr<int64_t>("window").Attr<float>("softcap")
                                  .Attr<int64_t>("chunk").Attr<bool>("writes"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jetllama_delta_rule, DeltaRuleImpl,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>()
                                  .Arg<S32>().Arg<S32>().Arg<S32>().Arg<F32>().Ret<F32>().Ret<F32>()
                                  .Attr<int64_t>("key_dim").Attr<int64_t>("page_size"));

#pragma GCC visibility pop
