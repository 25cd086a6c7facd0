"""karat builds without a CUDA toolkit or jaxlib by restating parts of their headers. The compiler holds each
restated constant, field and function against the original."""

import importlib.util
import re
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT

# Whether two types cross a call alike: the same size and class, and the same of what a pointer points at.
PRELUDE = """
#include <cstddef>
#include <type_traits>
template <class T> constexpr bool is_opaque() {
  if constexpr (requires { sizeof(T); }) return sizeof(T) == 1; else return true;
}
template <class A, class B> constexpr bool alike() {
  using To = std::remove_pointer_t<A>;
  using Theirs = std::remove_pointer_t<B>;
  if constexpr (std::is_pointer_v<A> && std::is_pointer_v<B> && !std::is_class_v<To>) {
    if constexpr (!is_opaque<To>() && !is_opaque<Theirs>()) return alike<To, Theirs>();
  }
  return sizeof(A) == sizeof(B) && std::is_floating_point_v<A> == std::is_floating_point_v<B>;
}
#define FIELD(ours, a, theirs, b) \\
  static_assert(offsetof(ours, a) == offsetof(theirs, b) && sizeof(ours::a) == sizeof(theirs::b), #ours #a);
#define EQUAL(ours, theirs) static_assert(static_cast<long>(ours) == static_cast<long>(theirs), #ours);
"""

CUDA_CONSTANTS = {
    "kOutOfMemory": "CUDA_ERROR_OUT_OF_MEMORY",
    "kStubLibrary": "CUDA_ERROR_STUB_LIBRARY",
    "kNoDevice": "CUDA_ERROR_NO_DEVICE",
    "kNotReady": "CUDA_ERROR_NOT_READY",
    "kIllegalAddress": "CUDA_ERROR_ILLEGAL_ADDRESS",
    "kAttributeComputeMode": "CU_DEVICE_ATTRIBUTE_COMPUTE_MODE",
    "kAttributeL2Bytes": "CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE",
    "kAttributeCapabilityMajor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
    "kAttributeCapabilityMinor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
    "kStreamNonBlocking": "CU_STREAM_NON_BLOCKING",
    "kHostMemoryMapped": "CU_MEMHOSTALLOC_DEVICEMAP",
    "kCaptureThreadLocal": "CU_STREAM_CAPTURE_MODE_THREAD_LOCAL",
}
CUDA_STRUCTS = {
    "Location": ("CUmemLocation", "type id"),
    "AllocationProperties": (
        "CUmemAllocationProp",
        "type handle_types=requestedHandleTypes location windows_metadata=win32HandleMetaData "
        "flags=allocFlags",
    ),
    "Access": ("CUmemAccessDesc", "location flags"),
}
# cuda.h may rename these to a later version, whose arguments are the same.
SAME_IN_LATER_VERSIONS = {"cuEventElapsedTime"}

XLA_CONSTANTS = {
    "kMajorVersion": "XLA_FFI_API_MAJOR",
    "kMetadataExtension": "XLA_FFI_Extension_Metadata",
    "kMayRunInCudaGraphs": "XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE",
    "kStringAttribute": "XLA_FFI_AttrType_STRING",
    "kInvalidArgument": "XLA_FFI_Error_Code_INVALID_ARGUMENT",
    "kBoolType": "XLA_FFI_DataType_PRED",
}
XLA_TYPES = "F64 F32 F32 F16 BF16 F8E4M3FN F8E5M2 U8 F8E8M0FNU C64 C128 S8 U8 S32 S64"
XLA_STRUCTS = {
    "Header": ("XLA_FFI_Api", "size=struct_size extension=extension_start"),
    "Version": ("XLA_FFI_Api_Version", "major=major_version minor=minor_version"),
    "Metadata": ("XLA_FFI_Metadata", "size=struct_size version=api_version traits"),
    "Extension": (
        "XLA_FFI_Metadata_Extension",
        "size=extension_base.struct_size type=extension_base.type next=extension_base.next metadata",
    ),
    "Text": ("XLA_FFI_ByteSpan", "start=ptr length=len"),
    "Buffer": ("XLA_FFI_Buffer", "dtype data rank extents=dims"),
    "Buffers": ("XLA_FFI_Args", "count=size types each=args"),
    "Attributes": ("XLA_FFI_Attrs", "count=size types names values=attrs"),
    "ErrorRequest": ("XLA_FFI_Error_Create_Args", "message code=errc"),
    "StreamRequest": ("XLA_FFI_Stream_Get_Args", "context=ctx stream"),
    "Api": (
        "XLA_FFI_Api",
        "version=api_version internal=internal_api make_error=XLA_FFI_Error_Create "
        "get_stream=XLA_FFI_Stream_Get",
    ),
    "CallFrame": ("XLA_FFI_CallFrame", "api context=ctx stage operands=args results=rets attributes=attrs"),
}


def assertions_on(header, constants, structs):
    """Fails if the header has a constant or a struct that the tables lack."""
    text = (ROOT / header).read_text()
    assert set(re.findall(r"inline constexpr \w+ (\w+) =", text)) == set(constants)
    assert set(re.findall(r"struct (\w+) \{", text)) - {"Driver"} == set(structs)
    lines = [f"EQUAL({ours}, {theirs})" for ours, theirs in constants.items()]
    for ours, (theirs, fields) in structs.items():
        for names in (field.split("=") for field in fields.split()):
            lines.append(f"FIELD({ours}, {names[0]}, {theirs}, {names[-1]})")
    return lines


def compile_(header, namespace, original, folder, lines):
    source = [
        PRELUDE,
        f"#include <{original}>",
        f'#include "{header}"',
        f"using namespace {namespace};",
        *lines,
    ]
    includes = [f"-I{each}" for each in (ROOT, ROOT / "kernels/include", folder)]
    command = ["c++", "-std=c++20", "-fsyntax-only", "-w", *includes, "-xc++", "-"]
    done = subprocess.run(command, input="\n".join(source), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_driver_calls_are_those_of_cuda_h():
    nvcc = subprocess.run([ROOT / "scripts/find-nvcc"], capture_output=True, text=True).stdout.strip()
    if not nvcc:
        pytest.skip("there is no CUDA toolkit")
    header = "tools/harness/worker/cuda_driver.h"
    lines = assertions_on(header, CUDA_CONSTANTS, CUDA_STRUCTS)
    lines += [f"EQUAL(sizeof({ours}), sizeof({theirs}))" for ours, (theirs, _) in CUDA_STRUCTS.items()]
    lines += [
        "EQUAL(kHostMemoryMapped, CU_MEMHOSTREGISTER_DEVICEMAP)",
        "EQUAL(Location{}.type, CU_MEM_LOCATION_TYPE_DEVICE)",
        "EQUAL(AllocationProperties{}.type, CU_MEM_ALLOCATION_TYPE_PINNED)",
        "EQUAL(Access{}.flags, CU_MEM_ACCESS_FLAGS_PROT_READWRITE)",
        "template <class... A, class... B> constexpr bool matches(Function<A...>*, CUresult (*)(B...)) {",
        "  return (alike<A, B>() && ...); }",
    ]
    functions = re.findall(r'(\w+)\{\s*"(cu\w+)"\}', (ROOT / header).read_text())
    assert len(functions) > 30
    for member, name in functions:
        lines.append(f'static_assert(matches((decltype(Driver::{member})*)nullptr, {name}), "{name}");')
        if name not in SAME_IN_LATER_VERSIONS:
            lines += [f"#ifdef {name}", f"#error {name} is the name of an old version", "#endif"]
    compile_(header, "karat::worker::cuda", "cuda.h", Path(nvcc).resolve().parents[1] / "include", lines)


def test_the_xla_structs_are_those_of_jaxlib():
    jaxlib = importlib.util.find_spec("jaxlib")
    if jaxlib is None:
        pytest.skip("there is no jaxlib")
    header = "tools/frameworks/xla_abi.h"
    lines = assertions_on(header, XLA_CONSTANTS, XLA_STRUCTS)
    lines += ["FIELD(Buffers, each, XLA_FFI_Rets, rets)"]
    lines += [f"EQUAL(kTypes[{i}], XLA_FFI_DataType_{name})" for i, name in enumerate(XLA_TYPES.split())]
    compile_(header, "karat::xla", "xla/ffi/api/c_api.h", Path(jaxlib.origin).parent / "include", lines)
