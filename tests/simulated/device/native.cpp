// What a CPU build of torch lacks to hold tensors on "cuda:0": a device guard, CUDA hooks and an allocator.
// The memory is the host's.
#include <ATen/core/TensorBase.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;

struct _object;
_object* THPVariable_Wrap(const at::TensorBase&);

static const Device GPU(kCUDA, 0);

extern "C" {
int64_t allocated = 0, peak = 0;
}

// The host's and the device's pointer to a piece of memory both hold the one CPU storage that owns it.
static void release_host(void* owner) { delete static_cast<Storage*>(owner); }

static void release_device(void* owner) {
  __sync_sub_and_fetch(&allocated, static_cast<Storage*>(owner)->nbytes());
  release_host(owner);
}

static DataPtr pointer_to(const Storage& owner, bool on_device) {
  if (on_device) peak = std::max(peak, __sync_add_and_fetch(&allocated, owner.nbytes()));
  return {const_cast<void*>(owner.data()), new Storage(owner), on_device ? release_device : release_host,
          on_device ? GPU : Device(kCPU)};
}

static struct : Allocator {
  DataPtr allocate(size_t size) override {
    return pointer_to(Storage(Storage::use_byte_size_t(), size, GetCPUAllocator()), true);
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} allocator;

// The same memory, as a tensor of the other device.
extern "C" _object* flip(TensorImpl* tensor) {
  bool to_device = tensor->is_cpu();
  const auto& data = tensor->storage().data_ptr();
  const Storage& owner =
      data.get_deleter() == release_device ? *static_cast<Storage*>(data.get_context()) : tensor->storage();
  Storage storage(Storage::use_byte_size_t(), owner.nbytes(), pointer_to(owner, to_device),
                  to_device ? &allocator : GetCPUAllocator(), true);
  DispatchKeySet keys(to_device ? DispatchKey::CUDA : DispatchKey::CPU);
  auto other = at::detail::make_tensor_base<TensorImpl>(std::move(storage), keys, tensor->dtype());
  other.unsafeGetTensorImpl()->set_sizes_and_strides(tensor->sizes(), tensor->strides(), tensor->storage_offset());
  return THPVariable_Wrap(other);
}

extern "C" void mark_number(TensorImpl* tensor) { tensor->set_wrapped_number(true); }

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(GPU); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(kCUDA, &allocator)
