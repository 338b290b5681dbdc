// A "cuda" device with no GPU. Its tensors hold host memory and its kernels are the CPU's, but the
// dispatcher, autocast and autograd's device threads all take their CUDA paths. A CUDA build's own
// libraries are loaded first, so what is registered here takes their place.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>
#include <atomic>
#include <set>
using namespace c10;
using at::Tensor;
using Names = std::set<std::string>;

extern "C" {
int64_t sim_capacity = INT64_MAX, sim_peak = 0, sim_asserted = 0;
void (*sim_observer)(const char* kind, const char* op, int64_t count) = nullptr;
}

namespace {
constexpr int kDevices = 2;
thread_local DeviceIndex current = 0;
std::atomic<int64_t> live{0};

void observe(const char* kind, const std::string& op, int64_t count = 1) {
  if (sim_observer && count) sim_observer(kind, op.c_str(), count);
}

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  Device getDevice() const override { return {kCUDA, current}; }
  void setDevice(Device d) const override { uncheckedSetDevice(d); }
  void uncheckedSetDevice(Device d) const noexcept override { if (d.has_index()) current = d.index(); }
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, d.has_index() ? d : getDevice()); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream getNewStream(Device d, int) const override { return getStream(d); }
  Stream getStreamFromGlobalPool(Device d, bool) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

struct Block { Storage host; int64_t bytes; };
DataPtr borrow(const Storage& from, Device device) {
  int64_t bytes = device.is_cuda() ? from.nbytes() : 0;
  TORCH_CHECK_WITH(OutOfMemoryError, !bytes || live + bytes <= sim_capacity, "CUDA out of memory (simulated)");
  sim_peak = std::max<int64_t>(sim_peak, live += bytes);
  auto release = [](void* p) { live -= static_cast<Block*>(p)->bytes; delete static_cast<Block*>(p); };
  return {from.mutable_data(), new Block{from, bytes}, release, device};
}

struct DeviceAllocator final : Allocator {
  DataPtr allocate(size_t n) override {
    return borrow(Storage(Storage::use_byte_size_t(), n, GetCPUAllocator()), {kCUDA, current});
  }
  void copy_data(void* to, const void* from, size_t n) const override { default_copy_data(to, from, n); }
} allocator;

at::Generator& generator(DeviceIndex index) {
  static at::Generator all[kDevices] = {at::detail::createCPUGenerator(), at::detail::createCPUGenerator()};
  return all[index < 0 ? current : index];
}

// One call's tensors, as seen from the other side.
struct Mirror {
  std::vector<std::pair<Storage, Storage>> storages;  // Device, host.
  std::vector<std::pair<Tensor, Tensor>> tensors;
  Device device{kCUDA, current};

  Storage across(const Storage& s) {
    bool down = s.device().is_cuda();
    for (auto& [d, h] : storages) if ((down ? d : h).is_alias_of(s)) return down ? h : d;
    Storage made(Storage::use_byte_size_t(), s.nbytes(), borrow(s, down ? Device(kCPU) : device),
                 down ? GetCPUAllocator() : &allocator, true);
    storages.emplace_back(down ? s : made, down ? made : s);
    return made;
  }
  Tensor across(const Tensor& t) {
    bool down = t.is_cuda();
    for (auto& [d, h] : tensors) if ((down ? d : h).is_same(t)) return down ? h : d;
    Tensor r;
    for (auto& [d, h] : tensors)  // A view is an inference tensor only if its base is.
      if (!down && h.is_alias_of(t))
        r = at::detail::make_tensor<TensorImpl>(TensorImpl::VIEW, Storage(d.storage()), d.key_set(), t.dtype());
    if (!r.defined())
      r = at::detail::make_tensor<TensorImpl>(
          across(t.storage()), DispatchKeySet(down ? DispatchKey::CPU : DispatchKey::CUDA), t.dtype());
    r.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
    r._set_conj(t.is_conj()), r._set_neg(t.is_neg());
    tensors.emplace_back(down ? t : r, down ? r : t);
    return r;
  }
  void follow_resizes() {
    for (auto& [d, h] : storages) if (d.nbytes() != h.nbytes()) {
      d.set_data_ptr_noswap(borrow(Storage(Storage::use_byte_size_t(), h.nbytes(), GetCPUAllocator()), d.device()));
      std::memcpy(d.mutable_data(), h.data(), h.nbytes());
      d.set_nbytes(h.nbytes());
    }
    for (auto& [d, h] : tensors) {
      Storage s = across(h.storage());
      if (!s.is_alias_of(d.storage())) d.unsafeGetTensorImpl()->set_storage_keep_dtype(s);
      if (d.sizes() != h.sizes() || d.strides() != h.strides() || d.storage_offset() != h.storage_offset())
        d.unsafeGetTensorImpl()->set_sizes_and_strides(h.sizes(), h.strides(), h.storage_offset());
    }
  }
};

template <class F> IValue map_tensors(const IValue& v, const F& f) {
  if (v.isTensor()) return v.toTensor().defined() ? IValue(f(v.toTensor())) : v;
  if (!(v.isTensorList() || v.isOptionalTensorList())) return v;
  impl::GenericList list(v.toList().elementType());
  for (const IValue& item : v.toListRef()) list.push_back(map_tensors(item, f));
  return list;
}

const Names kNoLaunch{"empty", "empty_strided", "as_strided", "view", "_reshape_alias", "unfold", "resize_",
    "set_", "view_as_real", "view_as_complex", "_local_scalar_dense", "is_set_to"};
const Names kSyncs{"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim",
    "unique_consecutive", "bincount", "repeat_interleave"};
const Names kIndexed{"index", "_index_put_impl_"};
const Names kHostScalars{"fill_", "masked_fill_", "index_fill_", "where", "_index_put_impl_"};
const Names kAsserts{"index", "_index_put_impl_", "gather", "scatter", "scatter_", "scatter_add", "scatter_add_",
    "index_select", "index_add_", "nll_loss_forward", "binary_cross_entropy", "multinomial", "bernoulli_",
    "_assert_async"};
const Names kProducts{"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"};
const Names kOneDtype{"native_layer_norm", "native_group_norm"};  // The CPU's accept a mixture.

int64_t launches(const std::string& name, const Stack& args) {
  bool fused = name.rfind("_foreach_", 0) == 0;
  if (!fused && name != "cat") return !kNoLaunch.count(name);
  auto list = args[0].toTensorVector();
  int64_t n = list.size();
  for (auto& t : list)
    if (t.dtype() != list[0].dtype() || t.device() != list[0].device() || (fused && !t.is_non_overlapping_and_dense())) return n;
  return (n + 109) / 110 + (name == "_foreach_norm");
}

// As on Ampere and later, torch.backends decides. By default convolutions do, and matmuls do not.
bool uses_tf32(at::Float32Op op) {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
}

Tensor tf32(const Tensor& t) { return t.view(kInt).add(0x1000).bitwise_and(~0x1FFF).view(kFloat).where(t.isfinite(), t); }

void kernel(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const std::string name = schema.name().substr(6);
  TORCH_CHECK(!sim_asserted, "CUDA error: device-side assert triggered (simulated)");
  impl::ExcludeDispatchKeyGuard no_autocast(autocast_dispatch_keyset);
  at::AutoDispatchBelowADInplaceOrView below;
  Stack args(stack->end() - schema.arguments().size(), stack->end());
  stack->resize(stack->size() - args.size());
  const bool copies = name == "copy_", foreach = name.rfind("_foreach_", 0) == 0;
  int64_t count = launches(name, args);
  Mirror mirror;
  std::optional<Device> seen;
  std::optional<ScalarType> floating;
  if (copies) {
    bool up = args[1].toTensor().is_cpu(), down = args[0].toTensor().is_cpu();
    if (up || down) count = 0, observe(up ? "h2d" : "d2h", name), observe("sync", up ? "h2d" : "d2h", !args[2].toBool());
  }
  for (size_t i = 0; i < args.size(); ++i) {
    const Argument& formal = schema.arguments()[i];
    IValue& v = args[i];
    if (v.isDevice()) { if (v.toDevice().has_index()) mirror.device = v.toDevice(); v = Device(kCPU); }
    if (v.isStorage()) v = mirror.across(v.toStorage());
    if (formal.name() == "generator" && v.isNone()) v = generator(mirror.device.index());
    v = map_tensors(v, [&](const Tensor& t) {
      bool index = kIndexed.count(name) && formal.name() == "indices";
      if (index && (t.scalar_type() == kBool || t.is_cpu())) observe("sync", name);
      if (!(copies || foreach || index)) {
        bool written = formal.alias_info() && formal.alias_info()->isWrite();
        bool scalar = t.is_cpu() && !t.dim() && !written && (op.hasTag(at::Tag::pointwise) ||
            kHostScalars.count(name) || formal.name() == "lr" || t.unsafeGetTensorImpl()->is_wrapped_number());
        TORCH_CHECK(scalar || (t.is_cuda() && t.device() == seen.value_or(t.device())),
            "Expected all tensors to be on the same device, but ", name, "'s ", formal.name(), " is on ", t.device());
      }
      if ((kProducts.count(name) || kOneDtype.count(name)) && t.is_floating_point()) {
        TORCH_CHECK(t.scalar_type() == floating.value_or(t.scalar_type()), name, ": expected scalar type ", *floating, " but found ", t.scalar_type());
        floating = t.scalar_type();
      }
      if (!t.is_cuda()) return t;
      if (!seen) seen = mirror.device = t.device();
      return mirror.across(t);
    });
  }
  observe("launch", name, count), observe("sync", name, kSyncs.count(name));
  // As a tensor core does: 16-bit or TF32 operands, sums in fp32, one rounding.
  const bool product = kProducts.count(name) && !schema.is_mutable() && floating;
  const bool widened = product && isReducedFloatingType(*floating);
  const bool rounded = product && *floating == kFloat && uses_tf32(name[0] == 'c' ? at::Float32Op::CONV : at::Float32Op::MATMUL);
  for (size_t i = 0; (widened || rounded) && i < args.size(); ++i) {
    const auto& formal = schema.arguments()[i].name();
    bool bias = formal == "bias" || (formal == "self" && name.find("add") != std::string::npos);
    args[i] = map_tensors(args[i], [&](const Tensor& t) { return widened ? t.to(kFloat) : bias ? t : tf32(t); });
  }
  // CUDA's softmax reads 16 bits and writes fp32 in one kernel, and its backward does the reverse.
  std::optional<ScalarType> narrowed = widened ? floating : std::nullopt;
  if ((name == "_softmax" || name == "_log_softmax") && args[2].toBool()) args[0] = args[0].toTensor().to(kFloat), args[2] = false;
  if (name.find("softmax_backward_data") != std::string::npos && args[0].toTensor().scalar_type() != args[3].toScalarType())
    narrowed = args[3].toScalarType(), args[3] = kFloat;
  try {
    // Past a Python kernel that the call has been through already, which would convert the error.
    const bool has_passed = kAsserts.count(name) && op.hasKernelForDispatchKey(DispatchKey::BackendSelect);
    has_passed ? op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &args) : op.callBoxed(&args);
  } catch (const c10::Error& error) {
    std::string text = error.what_without_backtrace();
    bool of_values = false;
    for (auto word : {"out of", "between 0 and 1", "probabilit", "p_in"}) of_values |= text.find(word) != std::string::npos;
    if (!(of_values && kAsserts.count(name))) throw;
    sim_asserted = 1;
    TORCH_CHECK(false, "CUDA error: device-side assert triggered (simulated, in ", name, ": ", text, ")");
  }
  if (schema.is_mutable()) mirror.follow_resizes();
  for (const IValue& result : args)
    stack->push_back(map_tensors(result, [&](const Tensor& t) {
      for (auto& [d, h] : mirror.tensors) if (h.is_same(t)) return d;
      return copies ? t : mirror.across(narrowed ? t.to(*narrowed) : t);
    }));
}
}  // namespace

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return current; }
  const Generator& getDefaultGenerator(DeviceIndex index) const override { return generator(index); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return &allocator; }
};
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, REGISTRY_PREFERRED, CUDAHooks);
}  // namespace at

extern "C" int64_t sim_live() { return live; }

// Leaves a CUDA build with no more than the CPU build has. The dispatcher has no public way to.
extern "C" void sim_remove_real_kernels() {
  auto& dispatcher = Dispatcher::singleton();
  for (const auto& id : dispatcher.getAllOpNames()) {
    if (id.name.rfind("aten::", 0)) continue;
    auto& entry = dispatcher.findOp(id)->operatorDef_->op;
    for (auto key : {DispatchKey::CUDA, DispatchKey::SparseCUDA, DispatchKey::SparseCsrCUDA})
      if (entry.kernels_.erase(key)) entry.updateDispatchTableFull_(dispatcher);
  }
  std::atexit([] { Dispatcher::singleton().guard_->alive = false; });  // Or they are removed again.
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(nullptr);
  c10d::TimerRegistry()->Register(kCUDA, [](Device) { return nullptr; }, REGISTRY_PREFERRED);
}

extern "C" void sim_install() {
  SetAllocator(kCUDA, &allocator, 1);
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  const Names whole{"copy_", "convolution", "convolution_backward"};
  for (const auto& id : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(id);
    if (!op || id.name.rfind("aten::", 0) || op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd)) continue;
    std::string name = id.name.substr(6);
    if (name == "stack" || name == "_stack") continue;  // The CPU's own shortcut; CUDA goes through cat.
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || whole.count(name) || !name.rfind("_foreach_", 0))
      library->impl((name + (id.overload_name.empty() ? "" : "." + id.overload_name)).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&kernel>());
  }
}

TORCH_LIBRARY(simcuda, m) {
  m.def("use_generator(int index, Generator? generator) -> ()",
        [](int64_t index, std::optional<at::Generator> given) { generator(index) = *given; });
}
